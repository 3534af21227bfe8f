"""The base class of every component's settings, and the annotation that says what a setting changes."""

from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from reidzoo.core.errors import ReidError, make_unknown_name_error

Fraction = Annotated[float, Field(ge=0, le=1)]
# Stored as an absolute path, so that a run resumes from any working directory.
File = Annotated[str, AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]


class Effect(Enum):
    """What a setting changes. Resuming, sweeps, reports and distributed runs all read this declaration.

    A setting without one has the effect `TRAINING`. The annotation must be the outermost one, as in
    `Annotated[str | None, Effect.LOCAL]`.

    Example:
        ```python
        class MyLossOptions(TermOptions):
            margin: float = 0.3
            chunk_size: Annotated[int, Effect.EXECUTION] = 256
        ```
    """

    TRAINING = auto()
    """Changes the trained weights. A resumed run cannot change it, and a sweep trains again."""
    RESUMABLE = auto()
    """Like `TRAINING`, but a resumed run may change it, as with `train.epochs`."""
    SCORING = auto()
    """Changes the scores but not the weights. A sweep scores again, and a report gives each value its own row."""
    PROTOCOL = auto()
    """Like `SCORING`, but it belongs to the benchmark and not to the method, as with `test.ap`."""
    EXECUTION = auto()
    """Changes no result. All processes of a distributed run must have the same value."""
    LOCAL = auto()
    """Changes no result, and may differ between machines, as with the path of data that is identified by content."""


class InvalidValue(ReidError):
    """A value outside its setting's type or range, as opposed to an invalid combination of settings."""


class Options(BaseModel):
    """Typed, validated and immutable settings. Subclass it and declare fields with defaults, as in a dataclass.

    An unknown key is an error that suggests the nearest valid one. The default of a field that is added later must
    reproduce the earlier behavior, since stored runs are read with it.

    Example:
        ```python
        class PoolingOptions(Options):
            power: PositiveFloat = 3.0

        options = PoolingOptions.parse({"power": 2})
        ```
    """

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise make_unknown_name_error("key", key, cls.model_fields)
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Validate `values`, and raise a `ReidError` that names the first invalid setting.

        Args:
            values: The settings by field name.
            where: Their dotted key in the config, such as "losses.triplet", for the error message.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            key = ".".join(str(part) for part in (where, *details["loc"]) if part != "")
            error_type: type[ReidError] = ReidError
            if details["type"] == "value_error":
                reason = str(details["ctx"]["error"])
            elif details["type"] == "missing":
                reason = "a value is missing."
            else:
                reason = f"{details['msg'].replace('Input should', 'should')}, not {details['input']!r}."
                error_type = InvalidValue
            raise error_type(f"{key}: {reason}" if key else reason) from None

    def get_effect(self, name: str) -> Effect | None:
        """Return the effect declared on the field `name`, if any. Override it where that depends on another field."""
        return next((item for item in type(self).model_fields[name].metadata if isinstance(item, Effect)), None)
