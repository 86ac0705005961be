import pytest

from tests.cluster.release import wait_for_output

LOCATE_COMMAND = "radioscape locate office scans.csv"


@pytest.mark.usefixtures("sites")
def test_backup_restores_deleted_site(release):
    def run_in_ingest_pod(command, stdin=b""):
        process = release.start_process(
            "kubectl", "exec", "-i", "deployment/radioscape-ingest", "--", *command.split(), text=False
        )
        return wait_for_output(process, stdin)

    expected = release.run_remote(LOCATE_COMMAND)
    backup = run_in_ingest_pod("radioscape backup -")
    release.run_remote("python3 -c \"from radioscape.client import Client; Client().maps.delete('office')\"")
    release.run_remote(f"if {LOCATE_COMMAND}; then false; fi")
    run_in_ingest_pod("radioscape restore - --replace", backup)
    assert release.run_remote(LOCATE_COMMAND) == expected
