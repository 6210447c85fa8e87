"""One file for each task of `neurosym run`. Each defines `TASK`."""
