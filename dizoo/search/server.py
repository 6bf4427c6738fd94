"""An MCP server that searches passages by BM25.

A passage is a row with `contents` (Search-R1's corpus), or `text`, `passage` or `context` and maybe a `title`; or a
line of a text file.
"""

from __future__ import annotations

import argparse
import sys
import unicodedata
from collections.abc import Callable, Mapping

from ding_rlhf.data.cells import Cells
from ding_rlhf.data.containers import read_tables
from ding_rlhf.errors import InputError, blaming
from ding_rlhf.extras import require_extra

_COLUMNS = ("contents", "text", "passage", "context")


def read_passages(source: str) -> list[str]:
    """Each passage once, since a file of questions repeats them."""
    passages: dict[str, None] = {}
    for table in read_tables(source, {*_COLUMNS, "title"}):
        for index in range(len(table.rows)):
            with blaming(table.where(index)):
                row = table.rows[index]
                cells = Cells(row if isinstance(row, Mapping) else {"text": row})
                if (column := cells.first(*_COLUMNS)) is None:
                    raise cells.missing("text", ", nor 'contents', 'passage' or 'context'")
                if not (text := cells.text(column).strip()):
                    raise InputError(f"'{column}' is empty.")
                title = None if column == "contents" else cells.get("title")
                passages[text if title is None else f"{title}: {text}"] = None
    return list(passages)


def _composed(text: str) -> str:
    """An accent that is stored apart from its letter would split the word."""
    return unicodedata.normalize("NFC", text)


def searcher(passages: list[str], top: int) -> Callable[[str], str]:
    import bm25s

    index = bm25s.BM25()
    index.index(bm25s.tokenize(list(map(_composed, passages)), show_progress=False), show_progress=False)

    def search(query: str) -> str:
        """Find the passages that best match a query."""
        words = bm25s.tokenize(_composed(query), return_ids=False, show_progress=False)
        places, scores = index.retrieve(words, k=min(top, len(passages)), show_progress=False)
        found = [passages[place] for place, score in zip(places[0], scores[0], strict=True) if score > 0]
        return "\n".join(f"Doc {number}: {text}" for number, text in enumerate(found, 1)) or "Nothing was found."

    return search


def main() -> None:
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
