"""Programs that need a GPU. Each has a process of its own, since CUDA cannot be stopped once it has started.

python gpu_programs.py PROGRAM FOLDER
"""

import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision import transforms as t

FLOATS = [t.ToTensor(), t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
CENTER = t.Compose([t.Resize(56), t.CenterCrop(48), *FLOATS])
AUGMENT = t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), *FLOATS])


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3))


def stock_images(folder):
    return torch.stack([image for image, _ in datasets.ImageFolder(folder, CENTER)])


def pinned(folder):
    """Knows nothing of onecopy. The GPU lags behind, so a buffer that is used again too early would show."""
    torch.manual_seed(0)
    loader = DataLoader(datasets.ImageFolder(folder, AUGMENT), 4, True, num_workers=2, pin_memory=True)
    batches = []
    for _ in range(3):
        for images, _ in loader:
            assert images.is_pinned()
            torch.cuda._sleep(20_000_000)
            batches.append(images.to("cuda", non_blocking=True))
    print([batch.double().sum().item() for batch in batches])


def training(folder):
    import onecopy

    def losses(loader):
        model, found = small_model().cuda(), []
        model(torch.zeros(1, 3, 48, 48, device="cuda"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                found.append(loss.item())
        return found

    torch.use_deterministic_algorithms(True)
    expected = losses(DataLoader(datasets.ImageFolder(folder, CENTER), 16))
    found = losses(onecopy.Loader(onecopy.ImageFolder(folder, CENTER), 16, device="cuda"))
    assert found == expected, (found, expected)


def nccl(folder):
    import onecopy

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    dist.barrier()
    rows = onecopy.once(lambda: list(range(1000)))()
    assert list(rows) == list(range(1000))
    train = onecopy.ImageFolder(folder, CENTER)
    assert onecopy.warm(train, group=dist.group.WORLD).cached == len(train)
    sampler = onecopy.MachineSampler(train)
    count = sum((labels >= 0).sum() for _, labels in onecopy.Loader(train, 4, sampler=sampler, device="cuda"))
    dist.all_reduce(count)
    assert count == len(train)
    dist.destroy_process_group()


def accelerate(folder):
    from accelerate import Accelerator

    import onecopy

    loader = Accelerator().prepare(onecopy.Loader(onecopy.ImageFolder(folder, CENTER), 5))
    for _ in range(2):
        images = torch.cat([images for images, _ in loader])
        assert images.is_cuda
        assert images.cpu().equal(stock_images(folder))


def lightning(folder):
    import lightning

    import onecopy

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 48 * 48, 3))

        def training_step(self, batch, _):
            seen.append(batch[0].clone())
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.001)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=2, **options)
    trainer.fit(Module(), onecopy.Loader(onecopy.ImageFolder(folder, CENTER), 5, device="cuda"))
    torch.testing.assert_close(torch.cat(seen).cpu(), stock_images(folder).repeat(2, 1, 1, 1))


def after_the_model(folder):
    """Probes, checks and workers all fork from a process that has started CUDA."""
    import onecopy

    model = small_model().cuda()
    warnings.simplefilter("error", onecopy.OnecopyWarning)
    train = onecopy.cache(datasets.ImageFolder(folder, CENTER), "after-the-model")
    assert onecopy.warm(train).cached == len(train)
    stock = DataLoader(train, 5, num_workers=2, pin_memory=True)
    for loader in (stock, onecopy.Loader(train, 5, device="cuda"), stock):
        images = torch.cat([images.cuda() for images, _ in loader])
        assert model(images).isfinite().all()
        torch.testing.assert_close(images.cpu(), stock_images(folder))


class Features(Dataset):
    def __init__(self, folder, device):
        self.images, self.device = datasets.ImageFolder(folder, CENTER), device
        self.model = small_model()[:3].cuda().eval()

    def __len__(self):
        return len(self.images)

    @torch.no_grad()
    def __getitem__(self, index):
        return self.model(self.images[index][0][None].cuda())[0].to(self.device)


def features(folder):
    """The loads themselves use the GPU, and may leave their results on it."""
    import onecopy

    for device in ("cpu", "cuda"):
        source = Features(folder, device)
        expected = torch.stack([source[index] for index in range(len(source))])
        cached, read = onecopy.cache(source, "features"), onecopy.memoize(source.__getitem__)
        assert onecopy.warm(cached).cached == len(source)
        for _ in range(2):
            torch.testing.assert_close(torch.stack([read(index) for index in range(len(source))]), expected)
            torch.testing.assert_close(torch.cat(list(DataLoader(cached, 5))), expected)
            torch.testing.assert_close(torch.cat(list(onecopy.Loader(cached, 5, num_workers=0))), expected)
        with torch.no_grad():
            source.model[0].bias += 1
        torch.testing.assert_close(next(iter(DataLoader(cached)))[0], source[0])


def shared(folder):
    import onecopy

    source = torch.utils.data.TensorDataset(torch.rand(1 << 16, 20, device="cuda"), torch.arange(1 << 16))
    expected = [tensor.clone() for tensor in source.tensors]
    for dataset in (source, onecopy.share(source)):
        columns = zip(*onecopy.Loader(dataset, 4096, num_workers=0))
        torch.testing.assert_close([torch.cat(column) for column in columns], expected)
    torch.testing.assert_close(onecopy.once(lambda: torch.ones(1 << 20).cuda())(), torch.ones(1 << 20).cuda())


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
