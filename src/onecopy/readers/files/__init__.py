"""`onecopy.open`: files whose blocks the machine holds once, and the fsspec protocol on top."""
