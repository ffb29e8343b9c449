"""pyspark.ml Params generated from a settings class in `spark_cf.settings`."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np
from pyspark.ml.param import Param, Params

from spark_cf.errors import create_unknown_name_error
from spark_cf.settings import ValidatedSettings

_ACCESSOR_PREFIXES = ("get", "set")


class DeclaredParams(Params):
    """Exposes each of `names` in `settings_class` as a Param, with MLlib's getters and setters."""

    def __init__(self, settings_class: type[ValidatedSettings], names: Iterable[str]) -> None:
        self._params_by_name: dict[str, Param] = {}  # `Params.__init__` reads it through `dir`.
        super().__init__()
        for name in names:
            field = settings_class.model_fields[name]
            converter = partial(_convert_value, settings_class, name)
            param = Param(self, name, field.description or "", converter)
            self._params_by_name[name] = param
            self._defaultParamMap[param] = field.default

    @property
    def params(self) -> list[Param]:
        """The Params, in declaration order."""
        return list(self._params_by_name.values())

    def __getattr__(self, name: str) -> Any:
        # During `copy.copy` the attribute does not exist yet, and reading it would recurse.
        params_by_name = self.__dict__.get("_params_by_name", {})
        if name in params_by_name:
            return params_by_name[name]
        prefix = name[:3]
        param_name = name[3:4].lower() + name[4:]
        if prefix == "get" and param_name in params_by_name:
            return lambda: self.getOrDefault(param_name)
        if prefix == "set" and param_name in params_by_name:
            return lambda value: self.setParams(**{param_name: value})
        raise AttributeError(f"{type(self).__name__} has no attribute '{name}'")

    def __dir__(self) -> Iterable[str]:
        accessor_names = [
            prefix + name[0].upper() + name[1:]
            for name in self._params_by_name
            for prefix in _ACCESSOR_PREFIXES
        ]
        return [*super().__dir__(), *self._params_by_name, *accessor_names]

    def setParams(self, **values: Any) -> Self:
        """Set Params by name.

        Args:
            **values: The new value of each Param.

        Returns:
            This object.

        Raises:
            InputError: A name is unknown, or a value is invalid.
        """
        for name, value in values.items():
            if name not in self._params_by_name:
                raise create_unknown_name_error("setting", name, self._params_by_name)
            param = self._params_by_name[name]
            # Convert first, because `set` would replace an InputError with a plain ValueError.
            self.set(param, param.typeConverter(value))
        return self

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the values that were set, omitting Params that have their defaults."""
        return {param.name: value for param, value in self._paramMap.items()}


def _convert_value(settings_class: type[ValidatedSettings], name: str, value: Any) -> Any:
    """Validate the setting `name`, unwrapping the NumPy scalars that parameter grids often hold."""
    python_value = value.item() if isinstance(value, np.generic) else value
    return settings_class.validate_value(name, python_value)
