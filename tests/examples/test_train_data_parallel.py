import sys

import numpy as np
import pytest
from support import ROOT, run
from support.mpi import mpiexec

EXAMPLE = ROOT / "examples" / "train_data_parallel.py"


@pytest.mark.heavy
def test_two_ranks_print_the_losses_of_one_process():
    alone, together = (
        [float(line.split()[-1]) for line in done.stdout.splitlines()]
        for done in (run(sys.executable, EXAMPLE), mpiexec(2, EXAMPLE))
    )
    np.testing.assert_allclose(together, alone, rtol=0, atol=1e-4)
    assert alone[-1] < alone[0] / 2
