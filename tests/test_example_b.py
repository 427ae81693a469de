import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "b_huge_file_list.py"


def test_ranks_from_torchrun_read_one_compact_list_that_one_of_them_built():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    output = subprocess.check_output([*torchrun, EXAMPLE], text=True)
    reports = re.findall(r"rank (\d), (\w+): read 2560 of 100000 rows, ([\d.]+) shared bytes", output)
    assert sorted(report[:2] for report in reports) == [
        (rank, dataset) for rank in "01" for dataset in ("HandMade", "Listed")
    ]
    assert all(float(size) <= 20 for *_, size in reports)
    first, second = re.findall(r"built by rank (\d)", output)
    assert first == second
