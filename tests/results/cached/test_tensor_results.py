import numpy as np
import pytest
import torch
from support import photo
from torchvision import transforms

from onecopy import RandomSourceError, cache

RANDOM = transforms.Compose([transforms.RandomCrop(8), transforms.PILToTensor()])
FIXED = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
USES = {
    "tensor": torch.tensor,
    "tensor with a dtype": lambda image: torch.tensor(image, dtype=torch.float32),
    "as_tensor with a dtype": lambda image: torch.as_tensor(image, dtype=torch.int64),
    "constructor": lambda image: torch.Tensor(image.float()),
    "stack": lambda image: torch.stack([image, image]),
    "operator": lambda image: 2 * image,
    "right operand": lambda image: torch.ones(1) + image,
    "index": lambda image: torch.zeros(3, 8, 8).copy_(image),
    "numpy": np.array,
}


class Finished:
    def __init__(self, transform, finish):
        self.transform, self.finish = transform, finish

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.finish(self.transform(photo(index))), index


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:__array__", "error::onecopy.OnecopyWarning")
@pytest.mark.parametrize("use", USES)
def test_work_on_a_tensor_result_is_refused_if_random_and_else_cached_whole(use, name):
    with pytest.raises(RandomSourceError, match=r"works on the transform's result \(it "):
        cache(Finished(RANDOM, USES[use]), name)
    source = Finished(FIXED, USES[use])
    torch.testing.assert_close(cache(source, name)[5], source[5])


@pytest.mark.parametrize("finish", [torch.as_tensor, lambda image: image if torch.is_tensor(image) else None])
def test_a_tensor_result_that_is_only_asked_for_its_type_is_split(finish, name):
    dataset = cache(Finished(RANDOM, finish), name)
    assert len({dataset[5][0].numpy().tobytes() for _ in range(8)}) > 1
