"""Each signature in the manual, as a block or in a sentence, is the function's real one."""

import pytest

from . import pages, signatures

# A signature that ends like this gives only the first parameters.
AND_MORE = ", ...)"


def documented():
    for page in pages.PAGES:
        for block in pages.python_blocks(page):
            if signatures.parse(block.text):
                yield pytest.param(page, block.text, id=str(block))
        # In a sentence, only the bare star tells a signature from a call.
        for span in pages.code_spans(page):
            if ", *, " in span:
                yield pytest.param(page, span, id=f"{page.name}:{span.partition('(')[0]}")


@pytest.mark.parametrize(("page", "text"), list(documented()))
def test_signature(page, text):
    name, signature = signatures.parse(text.replace(AND_MORE, ")"))
    written, real = list(signature.parameters.values()), signatures.public_parameters(name, page)
    assert written == (real[: len(written)] if AND_MORE in text else real)
