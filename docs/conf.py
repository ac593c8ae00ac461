"""The Sphinx configuration. It loads nothing from the network."""

import inspect
import sys
from pathlib import Path

from pygments.lexers.special import TextLexer

import dermprep

sys.path.append(str(Path(__file__).parent))

project = "dermprep"
release = dermprep.__version__
extensions = ["json_keys", "myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx_click"]

html_theme = "furo"
html_title = f"dermprep {release}"
html_show_copyright = False

myst_heading_anchors = 3
smartquotes = False  # it would turn the two hyphens of an option into a dash
default_role = "py:obj"

autodoc_member_order = "groupwise"
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"
numpydoc_show_class_members = False


def shorten_signature(app, object_type, name, value, options, signature, return_annotation):
    """Show the default of `progress` by its name, instead of its repr."""
    if signature:
        return signature.replace("<dermprep.pipeline.progress.Progress object>", "SILENT"), return_annotation
    return None


def is_internal_method(app, object_type, name, value, skip, options):
    """Omit the methods with no numpydoc section, except the hooks of `Progress`. None leaves the choice to autodoc."""
    if inspect.isfunction(value) and not value.__qualname__.startswith("Progress."):
        return ("." in value.__qualname__ and "\n---" not in (inspect.getdoc(value) or "")) or None
    return None


def setup(app):
    app.connect("autodoc-process-signature", shorten_signature)
    app.connect("autodoc-skip-member", is_internal_method)
    app.add_lexer("csv", TextLexer)
