"""An MCP server that searches passages by BM25.

A passage is a row with `contents` (Search-R1's corpus), or `text`, `passage` or `context` and maybe a `title`; or a
line of a text file.
"""

from __future__ import annotations

import argparse
import sys
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from ding_rlhf import InputError, require_extra
from ding_rlhf.data import Cells, read_tables

_COLUMNS = ("contents", "text", "passage", "context")


def read_passages(source: str) -> list[str]:
    """Return each passage of a file or folder once, since a file of questions repeats them."""
    passages: dict[str, None] = {}
    for table in read_tables(source, {*_COLUMNS, "title"}):
        for index in range(len(table.rows)):
            try:
                passages[_passage(table.rows[index])] = None
            except InputError as error:
                raise InputError(f"{table.where(index)}: {error}") from error
    return list(passages)


def _passage(row: Any) -> str:
    """Return a row's text, after its title if it has one."""
    cells = Cells(row if isinstance(row, Mapping) else {"text": row})
    column = cells.first(*_COLUMNS)
    if column is None:
        raise cells.missing("text", ", nor 'contents', 'passage' or 'context'")
    text = cells.text(column).strip()
    if not text:
        raise InputError(f"'{column}' is empty.")
    title = None if column == "contents" else cells.get("title")
    return text if title is None else f"{title}: {text}"


def _compose(text: str) -> str:
    """Join accents to their letters. One that is stored apart would split the word."""
    return unicodedata.normalize("NFC", text)


def searcher(passages: list[str], top: int) -> Callable[[str], str]:
    """Index the passages, and return the tool, which gives the `top` best matches of a query."""
    import bm25s

    index = bm25s.BM25()
    index.index(bm25s.tokenize(list(map(_compose, passages)), show_progress=False), show_progress=False)

    def search(query: str) -> str:
        """Find the passages that best match a query."""
        words = bm25s.tokenize(_compose(query), return_ids=False, show_progress=False)
        places, scores = index.retrieve(words, k=min(top, len(passages)), show_progress=False)
        found = [passages[place] for place, score in zip(places[0], scores[0], strict=True) if score > 0]
        return "\n".join(f"Doc {number}: {text}" for number, text in enumerate(found, 1)) or "Nothing was found."

    return search


def main() -> None:
    """Serve the tool on stdin and stdout."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages")
    parser.add_argument("--top", type=int, default=3, help="passages in a result")
    args = parser.parse_args()
    try:
        require_extra("search", "The search task")
        from mcp.server.mcpserver import MCPServer

        search = searcher(read_passages(args.passages), max(args.top, 1))
    except InputError as error:
        sys.exit(str(error))
    server = MCPServer("search", log_level="WARNING")
    server.tool()(search)
    server.run()


if __name__ == "__main__":
    main()
