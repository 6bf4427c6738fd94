"""The shape of the code base: which module may import which."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_imports_point_down_and_no_two_packages_import_each_other():
    """The contracts are in pyproject.toml."""
    # In a process of its own, since the linter turns off every logger that exists.
    program = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_there_is_no_import_cycle_between_files():
    """The contracts miss a cycle through an `__init__.py`. Imports in functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph("ding_rlhf", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the modules
