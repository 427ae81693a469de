"""The checks behind `onecopy doctor`."""
