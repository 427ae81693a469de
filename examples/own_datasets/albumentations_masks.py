"""Images and masks from a data frame, augmented by Albumentations. The resized pair is cached as bytes.

It reads data/train.csv, whose columns `image` and `mask` hold paths. Load it with `onecopy.Loader`: the
stock workers repeat Albumentations' random numbers in every epoch.
"""

import albumentations as A
import cv2
import pandas

import onecopy


class Tiles:
    def __init__(self, frame, transforms):
        self.frame, self.transforms = frame, transforms

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        image = cv2.cvtColor(cv2.imread(row["image"]), cv2.COLOR_BGR2RGB)
        out = self.transforms(image=image, mask=cv2.imread(row["mask"], cv2.IMREAD_GRAYSCALE))
        return out["image"], out["mask"]


steps = A.Compose([A.Resize(48, 48), A.RandomCrop(32, 32), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()])
train = Tiles(pandas.read_csv("data/train.csv"), steps)
train = onecopy.cache(train, "tiles")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
