"""The kinds of value that several parts of a recipe take."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Location = Annotated[
    str,
    BeforeValidator(lambda v: str(Path(v).expanduser()) if isinstance(v, os.PathLike) or str(v)[:1] == "~" else v),
    Field(min_length=1),
]
