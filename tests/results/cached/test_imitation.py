"""A cached dataset passes its source's `isinstance`, and code that relies on that still reads the cache."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.datasets import ImageFolder, VisionDataset

import onecopy
from onecopy import CachedDataset, cache, stats

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")


def test_it_passes_for_its_source_and_so_do_its_copies(folder, name):
    dataset = cache(ImageFolder(folder), name, transform=np.shape)
    twins = copy.copy(dataset), copy.deepcopy(dataset), pickle.loads(pickle.dumps(dataset))
    for each in (dataset, *twins, dataset.with_transform(np.shape), cache(dataset, name)):
        assert all(isinstance(each, kind) for kind in (ImageFolder, VisionDataset, CachedDataset))
        assert type(each) is CachedDataset and not isinstance(each, Subset) and each[0] == ((60, 80, 3), 0)


def test_code_that_looks_through_subsets_finds_the_source(folder, name):
    def targets_of(dataset):
        if isinstance(dataset, ImageFolder):
            return dataset.targets
        if isinstance(dataset, ConcatDataset):
            return [target for part in dataset.datasets for target in targets_of(part)]
        assert isinstance(dataset, Subset)
        return [targets_of(dataset.dataset)[index] for index in dataset.indices]

    part = Subset(ImageFolder(folder), [11, 0, 5])
    for source, expected in (part, [2, 0, 1]), (ConcatDataset([part, part]), [2, 0, 1] * 2):
        dataset = cache(source, name, transform=lambda image: image.width)
        assert targets_of(dataset) == expected
        for loader in (DataLoader, onecopy.Loader):
            ((widths, targets),) = loader(dataset, 6, num_workers=0)
            assert targets.tolist() == expected and widths.tolist() == [image.width for image, _ in source]
        assert stats(dataset).cached == 3


@pytest.mark.parametrize("source", [[1, 2], (1, 2), np.arange(2), torch.arange(2)])
def test_it_does_not_pass_for_what_c_code_would_read_directly(source, name):
    assert not isinstance(cache(source, name), type(source))


def test_trainer_reads_a_hugging_face_dataset_through_the_cache(tmp_path, name):
    import datasets
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, values):
            return {"loss": super().forward(values).sum()}

    source = datasets.Dataset.from_dict({"number": range(8), "note": ["unused"] * 8})
    dataset = cache(source, name, transform=lambda row: row | {"values": torch.tensor([2.0 * row["number"]])})
    assert isinstance(dataset, datasets.Dataset)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    (batch,) = transformers.Trainer(Model(1, 1), arguments, train_dataset=dataset).get_train_dataloader()
    assert list(batch) == ["values"] and sorted(batch["values"].flatten().tolist()) == list(range(0, 16, 2))
    assert stats(dataset).cached == 8
