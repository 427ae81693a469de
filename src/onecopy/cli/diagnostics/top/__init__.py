"""The readings behind `onecopy top`."""
