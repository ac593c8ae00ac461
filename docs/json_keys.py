"""A Sphinx directive that tabulates the JSON keys of a command from the `TypedDict` that its API function returns."""

import inspect
import re
from annotationlib import Format, get_annotations
from itertools import groupby
from pkgutil import resolve_name
from types import NoneType
from typing import Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from numpydoc.docscrape import NumpyDocString
from sphinx.util.docutils import SphinxDirective

JSON_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
FIELD_COMMENT_PATTERN = re.compile(r"^    (\w+): .*  # (.*)$", re.MULTILINE)


class JsonKeysDirective(SphinxDirective):
    """Its arguments are a function's dotted name and, if the JSON is an attribute of its result, that attribute."""

    required_arguments = 1
    optional_arguments = 1

    def run(self):
        function_name, *attribute_names = self.arguments
        result_type = resolve_name(function_name)
        for name in ("return", *attribute_names):
            result_type = get_annotations(result_type, format=Format.FORWARDREF)[name]
        # A nested type is tabulated once per page, after its first use.
        tabulated_types = self.env.current_document.setdefault("json_keys_types", set())
        nested_types = []
        sections = [format_key_table(result_type, nested_types)]
        for nested_type in nested_types:  # grows during the loop
            if nested_type not in tabulated_types:
                tabulated_types.add(nested_type)
                name = nested_type.__name__
                sections += [f"(json-{name})=\n**{name}**", format_key_table(nested_type, nested_types)]
        return self.parse_text_to_nodes("\n\n".join(sections))


def format_key_table(typed_dict, nested_types):
    """Return a Markdown table of the keys of `typed_dict`, and append each `TypedDict` in them to `nested_types`."""
    descriptions = collect_descriptions(typed_dict)
    type_texts = {}
    for key, annotation in get_type_hints(typed_dict).items():
        type_text = format_json_type(annotation, nested_types)
        if key in typed_dict.__optional_keys__:
            type_text += ", optional"
        type_texts[key] = type_text
    lines = ["| key | type | description |", "|---|---|---|"]
    # Adjacent keys that are described together share a row.
    for description, group in groupby(type_texts, key=lambda key: descriptions.get(key, "")):
        keys = list(group)
        types = [type_texts[key] for key in keys]
        type_text = types[0] if len(set(types)) == 1 else "; ".join(types)
        lines.append(f"| `{'`, `'.join(keys)}` | {type_text} | {description.replace('|', r'\|')} |")
    return "\n".join(lines)


def format_json_type(annotation, nested_types):
    if is_typeddict(annotation):
        nested_types.append(annotation)
        return f"[{annotation.__name__}](#json-{annotation.__name__.lower()})"
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return " or ".join(format_json_type(argument, nested_types) for argument in arguments)
    if origin is Literal:
        return " or ".join(f'`"{argument}"`' for argument in arguments)
    if origin in (list, tuple):
        return f"array of {format_json_type(arguments[0], nested_types)}"
    if origin is dict:
        return f"map to {format_json_type(arguments[1], nested_types)}"
    return JSON_TYPE_NAMES.get(annotation, "any value")


def collect_descriptions(typed_dict):
    """Return the description of each key, also inherited ones: its Attributes entry, or else its trailing comment."""
    descriptions = {}
    for base in filter(is_typeddict, typed_dict.__orig_bases__):
        descriptions |= collect_descriptions(base)
    descriptions |= dict(FIELD_COMMENT_PATTERN.findall(inspect.getsource(typed_dict)))
    for attribute in NumpyDocString(inspect.cleandoc(typed_dict.__doc__ or ""))["Attributes"]:
        for key in (attribute.name or attribute.type).split(","):
            descriptions[key.strip()] = " ".join(attribute.desc)
    return {key: text[:1].upper() + text[1:] for key, text in descriptions.items()}


def setup(app):
    app.add_directive("json-keys", JsonKeysDirective)
    return {"parallel_read_safe": True}
