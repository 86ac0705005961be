import pytest


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="s.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content
