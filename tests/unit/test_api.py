from tools.api import ROOT, generate_api


def test_generated_code_is_current(tmp_path):
    """If this fails, run `make api`."""
    generate_api(tmp_path)

    def read_generated_files(root):
        return {path.name: path.read_text() for path in (root / "radioscape" / "v1").glob("*_pb2*")}

    assert read_generated_files(tmp_path) == read_generated_files(ROOT / "src") != {}
