"""Why a reader could not send a value."""

import numpy as np

from qmigrate.catalog.layout import Unfit
from qmigrate.codec.cells import Cells
from qmigrate.codec.encoded import Problem

_PROBLEMS = {
    Unfit.ZERO_DATE: Problem(
        "it is a zero date, which stands for no day",
        'give this column zero_dates = "null" in the plan, or change the row',
    ),
    Unfit.NO_SUCH_DAY: Problem("the calendar has no such day"),
    Unfit.NOT_A_FLAG: Problem(
        "this TINYINT(1) holds a number other than 0 and 1",
        'give this column type = "int" in the plan, or change the row',
    ),
    Unfit.NO_LABEL: Problem("it is the empty value that an ENUM takes for a wrong label"),
    Unfit.NOT_UNICODE: Problem(
        "the text holds a byte that its character set gives no meaning",
        "correct the row, or exclude this column in the plan",
    ),
    Unfit.TOO_FAR: Problem("the number is too large to be a time"),
}


def unfit_problems(cells: Cells) -> dict[int, Problem]:
    rows = np.flatnonzero(cells.lengths < -1).tolist()
    return {row: _PROBLEMS[Unfit(cells.lengths[row])] for row in rows}
