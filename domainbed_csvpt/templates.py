"""Renders the package's HTML and SVG templates."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from .display import duration, visible


def render(package: str | None, name: str, /, **values: Any) -> str:
    """Fill in the template `name` of `package`. Every value is escaped, so text stays text."""
    environment = Environment(
        loader=PackageLoader(str(package), "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    environment.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format}
    environment.filters["duration"] = duration
    return environment.get_template(name).render(values)
