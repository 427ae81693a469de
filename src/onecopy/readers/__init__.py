"""Serving libraries' own readers, such as `Image.open` and `cv2.imread`, from the machine's cache."""
