"""Four frames of each video in data/videos.

Decoded frames take a hundred times the room of their file, so the file's bytes are cached, and decoded
from RAM.
"""

import io
import random
from itertools import islice
from pathlib import Path

import av
import numpy as np

import onecopy


class Clips:
    def __init__(self, root):
        self.paths = sorted(Path(root).glob("*.mp4"))

    def __len__(self):
        return len(self.paths)

    @onecopy.memoize  # added
    def read(self, path):
        return path.read_bytes()

    def __getitem__(self, index):
        with av.open(io.BytesIO(self.read(self.paths[index]))) as video:
            start = random.randrange(video.streams.video[0].frames - 3)
            frames = islice(video.decode(video=0), start, start + 4)
            return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


train = Clips("data/videos")

if __name__ == "__main__":
    print(train.read.warm(train.paths))
