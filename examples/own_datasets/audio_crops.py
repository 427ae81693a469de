"""A random second of each clip in data/audio.

Clips are cached whole. As 16-bit integers they take a quarter of the RAM of soundfile's default.
"""

import random
from pathlib import Path

import soundfile

import onecopy


class Seconds:
    def __init__(self, root):
        self.paths = sorted(Path(root).glob("*.flac"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        clip, rate = soundfile.read(self.paths[index], dtype="int16")
        start = random.randrange(len(clip) - rate + 1)
        return clip[start : start + rate] / 32768


train = Seconds("data/audio")
train = onecopy.cache(train, "clips")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
