"""Every private name of torch and torchvision that onecopy uses. A test fails when one of them goes."""

from typing import Any, TypeVar

import torch
from torch.utils._pytree import SUPPORTED_NODES as pytree_containers
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory

__all__ = [
    "collate",
    "collate_tensor_fn",
    "default_collate_fn_map",
    "pin_memory",
    "pytree_containers",
    "set_worker_info",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

TensorT = TypeVar("TensorT", bound=torch.Tensor)


def set_worker_info(worker_id: int, num_workers: int, seed: int, dataset: object) -> None:
    """Decide what `torch.utils.data.get_worker_info` returns in this process."""
    worker._worker_info = worker.WorkerInfo(id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset)  # type: ignore[arg-type]


# A context in which a tensor's subclass does not see what is done with it.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
unwatched = torch._C.DisableTorchFunction  # and one in which no `TorchFunctionMode` does either
extension_file = torch._C.__file__


def process_group_store(group: torch.distributed.ProcessGroup) -> "torch._C._distributed_c10d.Store":
    """Return the key-value store through which a group's ranks found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def collectives_begun(group: torch.distributed.ProcessGroup) -> int:
    """Count the collectives that this process has begun in a group."""
    return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]


def storage_users(storage: torch.UntypedStorage) -> int:
    """Count the tensors and storage objects that hold a storage."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def shared_storage(nbytes: int) -> torch.UntypedStorage:
    """Make a storage in shared memory, by the sharing strategy that is set."""
    return torch.UntypedStorage._new_shared(nbytes)  # type: ignore[no-any-return]


def storage_in_file(fd: int, nbytes: int) -> torch.UntypedStorage:
    """Map the start of a file as a shared storage, which keeps a copy of the descriptor."""
    return torch.UntypedStorage._new_shared_fd_cpu(fd, nbytes)  # type: ignore[attr-defined, no-any-return]


def storage_over(memory: Any) -> torch.UntypedStorage:
    """Make a storage of an array's bytes."""
    storage = torch.from_numpy(memory).untyped_storage()
    # Torch lets go of the array when it moves a storage to shared memory, though NumPy may still view it.
    vars(storage)["_onecopy_memory"] = memory
    return storage


def tensor_like(example: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """Make a tensor of a whole storage, with the type that `default_collate` gives to such samples."""
    return example.new(torch.TypedStorage(wrap_storage=storage, dtype=example.dtype, _internal=True))


def write_count(tensor: torch.Tensor) -> int:
    """Count the writes in place to a tensor and its views. Torch counts none in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


def has_hooks(module: object) -> bool:
    """Tell whether hooks run around a module's `forward`. Any other object has none."""
    return bool(getattr(module, "_forward_hooks", None) or getattr(module, "_forward_pre_hooks", None))


def are_modules_watched() -> bool:
    """Tell whether hooks run around the `forward` of every module, or `torch.jit.trace` records it."""
    module = torch.nn.modules.module
    return bool(module._global_forward_hooks or module._global_forward_pre_hooks or torch._C._is_tracing())


def augmentation_space(
    policy: Any, bins: int, height: int, width: int
) -> dict[str, tuple[list[float], bool]]:
    """List a policy's operations, such as `RandAugment`'s: their magnitudes, and whether those are signed."""
    if hasattr(policy, "_AUGMENTATION_SPACE"):  # v2
        entries = policy._AUGMENTATION_SPACE.items()
        space = {name: (make(bins, height, width), signed) for name, (make, signed) in entries}
    elif type(policy).__name__ == "TrivialAugmentWide":
        space = policy._augmentation_space(bins)
    else:
        space = policy._augmentation_space(bins, (height, width))
    return {
        name: ([] if magnitudes is None or not magnitudes.ndim else magnitudes.tolist(), signed)
        for name, (magnitudes, signed) in space.items()
    }


def augmentation_policies(auto_augment: Any) -> list[tuple[tuple[str, float, int | None], ...]]:
    """List the policies of an `AutoAugment`. Each operation has a name, a chance and a magnitude's bin."""
    return list(auto_augment.policies if hasattr(auto_augment, "policies") else auto_augment._policies)


def tensor_without_data(kind: type[TensorT], dtype: torch.dtype) -> TensorT:
    """Make an instance of a subclass, every operation on which goes to its `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, (1,), dtype=dtype, device=torch.device("cpu"))
