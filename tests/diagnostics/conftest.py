import pytest

pytest.importorskip("arviz")
