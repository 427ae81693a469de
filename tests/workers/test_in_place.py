import numpy as np
import pytest
import torch
from support import photo
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

import onecopy
from onecopy.system.torch_internals import default_collate_fn_map

SIDE, BATCH = 160, 4
STEPS = transforms.Compose([transforms.RandomCrop(SIDE), transforms.ToTensor()])
V2_STEPS = v2.Compose([v2.RandomCrop(SIDE), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


class Photos:
    def __init__(self, finish, steps=STEPS):
        self.finish, self.steps, self.kept = finish, steps, []
        self.photos = [photo(number, 200, 200) for number in range(5 * BATCH + 2)]

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        return self.finish(self, self.steps(self.photos[index]))


def batches_of(dataset, workers, *, is_installed=True, look=lambda batch: batch, **options):
    installation = onecopy.install(quiet=True) if is_installed else None
    try:
        torch.manual_seed(0)
        return [look(batch) for batch in DataLoader(dataset, BATCH, num_workers=workers, **options)]
    finally:
        if installation:
            installation.uninstall()


def with_gap(dataset, image):
    """Give the distance from the sample before, which is a sample's size only inside one batch."""
    dataset.kept.append(image.data_ptr())
    return image, image.data_ptr(), image.data_ptr() - dataset.kept[-2:][0]


@pytest.mark.parametrize("steps", [STEPS, V2_STEPS])
def test_fused_samples_are_written_where_their_batch_lies(steps):
    images, addresses, _ = batches_of(Photos(with_gap, steps), 0)[1]
    assert addresses.tolist() == [image.data_ptr() for image in images]
    assert images.untyped_storage().resizable() and type(images) is torch.Tensor


def test_so_they_are_in_a_worker():
    for images, _, gaps in batches_of(Photos(with_gap), 1)[:-1]:
        assert gaps[1:].eq(images[0].nbytes).all()


def test_so_are_several_views_of_a_sample():
    def views(dataset, image):
        other = dataset.steps(dataset.photos[0])
        return [(other, other.data_ptr()), (image, image.data_ptr())]

    for images, addresses in batches_of(Photos(views), 0)[2]:
        assert addresses.tolist() == [image.data_ptr() for image in images]


def frames(dataset, image):
    clip = [image, *(dataset.steps(dataset.photos[0]) for _ in range(BATCH - 1))]
    default_collate(clip).zero_()
    return clip


def previous(dataset, image):
    dataset.kept.append(image)
    return image, dataset.kept[max(0, len(dataset.kept) - BATCH - 1)].clone()


FINISHES = {
    "twice": lambda _, image: (image, image),
    "edited": lambda _, image: {"image": image.mul_(2), "part": image[0, :2]},
    "replaced": lambda _, image: (image + 1,),
    "turned": lambda _, image: (image.transpose(1, 2),),
    "as integers": lambda _, image: (image.mul_(255).round_().view(torch.int32), image),
    "as an array": lambda _, image: (np.asarray(image),),
    "two views": lambda dataset, image: (image, dataset.steps(dataset.photos[0])),
    "collated by the dataset": frames,
    "kept": previous,
}


def seen_and_then_spoilt(batch):
    tensors = list(batch.values() if isinstance(batch, dict) else batch)
    seen = []
    for tensor in tensors:
        seen.append((type(tensor), tensor.stride(), tensor.untyped_storage().nbytes(), tensor.clone()))
        tensor.fill_(-1)
    return seen


def assert_as_alone(make, workers, **options):
    alone, ours = (
        batches_of(make(), workers, is_installed=each, look=seen_and_then_spoilt, **options)
        for each in (False, True)
    )
    for batch, other in zip(alone, ours, strict=True):
        for (*facts, values), (*other_facts, other_values) in zip(batch, other, strict=True):
            assert facts == other_facts
            torch.testing.assert_close(values, other_values)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("finish", FINISHES)
def test_batches_are_the_same_whatever_the_dataset_does_with_its_images(finish, workers):
    assert_as_alone(lambda: Photos(FINISHES[finish]), workers)


def test_a_subclass_is_stacked_as_it_wishes():
    with tv_tensors.set_return_type("TVTensor"):
        assert_as_alone(lambda: Photos(lambda _, image: (image,), V2_STEPS), 0)


def edit_and_look_again(samples, **_):
    return default_collate([image for (image,) in samples]).zero_(), samples[0][0]


def test_a_users_collate_fn_gets_samples_that_are_apart_from_its_stack():
    assert_as_alone(lambda: Photos(lambda _, image: (image,)), 0, collate_fn=edit_and_look_again)


def test_so_does_a_function_that_the_user_has_added_to_default_collate(monkeypatch):
    def collate_tuples(samples, *, collate_fn_map):
        stack = collate_fn_map[torch.Tensor]
        return stack([image for (image,) in samples]).zero_(), samples[0][0].clone()

    monkeypatch.setitem(default_collate_fn_map, tuple, collate_tuples)
    assert_as_alone(lambda: Photos(lambda _, image: (image,)), 0)
