"""The trials that `onecopy doctor` runs in other processes. Each prints one line, and fails by its status."""

import glob
import io
import sys
from collections.abc import Callable

from onecopy.errors import OnecopyError


def find(key: str) -> str:
    from onecopy.cli.diagnostics.doctor.checks import trial_identity
    from onecopy.memory.segments.placement import Placement
    from onecopy.memory.segments.segment import Segment
    from onecopy.memory.stores.records import RecordStore

    segment = Segment.find(trial_identity(key), Placement())
    record = None if segment is None else RecordStore(segment).read(0)
    if record is None or record.tobytes() != key.encode():
        raise OnecopyError("/proc does not show it")
    return "found"


def decoders() -> str:
    import cv2
    import numpy as np
    import simplejpeg
    from PIL import Image, __version__

    file = io.BytesIO()
    Image.radial_gradient("L").convert("RGB").save(file, "JPEG")
    pixels = np.asarray(Image.open(file))
    if np.abs(simplejpeg.decode_jpeg(file.getvalue()).astype(int) - pixels).mean() > 1:
        raise OnecopyError("simplejpeg and Pillow decode a JPEG differently")
    if abs(np.asarray(cv2.resize(pixels, (64, 64))).mean() - pixels.mean()) > 1:
        raise OnecopyError("OpenCV resizes an image wrongly")
    return f"Pillow {__version__}, simplejpeg {simplejpeg.__version__} and OpenCV {cv2.__version__} work"


def kernels() -> str:
    from onecopy.transforms.imaging import extension

    if extension.kernels is None:
        raise OnecopyError(extension.describe())
    return extension.describe()


def cuda() -> str:
    import torch

    if not torch.cuda.is_available():
        if glob.glob("/dev/nvidia[0-9]*"):
            build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
            raise OnecopyError(f"there is a GPU, but torch {torch.__version__}, {build}, cannot use it")
        return f"torch {torch.__version__} sees no GPU, so batches stay on the CPU"
    if torch.ones(8).pin_memory().to("cuda", non_blocking=True).sum().item() != 8:
        raise OnecopyError("a batch changed on its way to the GPU")
    return f"a pinned batch reached {torch.cuda.get_device_name()} (1 of {torch.cuda.device_count()})"


if __name__ == "__main__":
    trials: dict[str, Callable[..., str]] = {
        "find": find,
        "decoders": decoders,
        "kernels": kernels,
        "cuda": cuda,
    }
    try:
        print(trials[sys.argv[1]](*sys.argv[2:]))
    except Exception as error:
        cause = "" if isinstance(error, OnecopyError) else f"{type(error).__name__}: "
        print(cause + " ".join(str(error).split()))
        sys.exit(1)
