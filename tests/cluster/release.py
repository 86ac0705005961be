"""A release of the chart in a temporary namespace, on the cluster that one kubeconfig file selects."""

import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import yaml

CHART = Path(__file__).parents[2] / "charts" / "radioscape"
RELEASE_NAME = "radioscape"
COMPONENTS = ("ingest", "classifier", "mapper", "tracker", "scheduler", "console", "redis")


class Release:
    def __init__(self, kubeconfig, values_file):
        self.namespace = f"radioscape-test-{secrets.token_hex(3)}"
        self._cluster_options = ["--kubeconfig", kubeconfig, "--namespace", self.namespace]
        self._values_options = ["--values", values_file] if values_file else []
        self.install_duration_s = None
        # These variables could select another cluster, overriding the kubeconfig.
        cluster_variable_prefixes = ("KUBECONFIG", "KUBERNETES_", "HELM_KUBE")
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith(cluster_variable_prefixes)
        }

    def start_process(self, program, *arguments, text=True):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [program, *self._cluster_options, *arguments], env=self._environment, text=text, **pipes
        )

    def run_kubectl(self, *arguments, stdin=""):
        return wait_for_output(self.start_process("kubectl", *arguments), stdin)

    def run_helm(self, *arguments):
        return wait_for_output(self.start_process("helm", *arguments))

    def get_resource(self, *arguments):
        return json.loads(self.run_kubectl("get", *arguments, "--output", "json"))

    def deploy(self, *settings):
        """Install or upgrade the release with the default values, overridden by `settings`."""
        set_options = [f"--set={setting}" for setting in settings]
        self.run_helm(
            "upgrade", "--install", RELEASE_NAME, CHART, "--reset-values", *self._values_options, *set_options, "--wait"
        )

    def list_ready_pods(self, component):
        """Return the names of the pods of `component` that are ready and not terminating."""
        return [
            pod["metadata"]["name"]
            for pod in self.get_resource("pods", "--selector", f"app.kubernetes.io/component={component}")["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and any(
                condition["type"] == "Ready" and condition["status"] == "True"
                for condition in pod["status"].get("conditions", ())
            )
        ]

    def add_client(self):
        """Start a long-lived copy of the `helm test` pod, with the admin token and the scripts of in_pod/."""
        pod = next(
            resource
            for resource in yaml.safe_load_all(self.run_helm("get", "hooks", RELEASE_NAME))
            if resource["kind"] == "Pod"
        )
        pod["metadata"] = {"name": "client"}
        pod["spec"]["terminationGracePeriodSeconds"] = 0
        container = pod["spec"]["containers"][0]
        container.update(command=["sleep"], args=["infinity"], workingDir="/tmp")
        next(variable for variable in container["env"] if variable["name"] == "TOKENS")["name"] = "RADIOSCAPE_TOKEN"
        self.run_kubectl("create", "--filename", "-", stdin=json.dumps(pod))
        self.run_kubectl("wait", "pod/client", "--for=condition=Ready", "--timeout=120s")
        for script in Path(__file__).with_name("in_pod").glob("*.py"):
            wait_for_output(self.start_shell(f"cat > {script.name}"), script.read_text())

    def start_shell(self, command):
        return self.start_process("kubectl", "exec", "--stdin", "client", "--", "sh", "-ec", command)

    def run_remote(self, command):
        return wait_for_output(self.start_shell(command))

    def run_local(self, command):
        """Run `command` without a server. It runs in the client pod, so that the build and the CPU are the same."""
        return self.run_remote(f"unset RADIOSCAPE_SERVER; {command}")

    def request_console(self, path):
        """Return the HTTP status and body of a GET with the admin token, separated by a space."""
        return self.run_remote(f"python3 request_console.py http://{RELEASE_NAME}-console-web:7651{path}")

    def read_metric(self, pod, name, label=""):
        """Return the sum of the series of metric `name` in `pod` whose labels contain `label`."""
        address = self.get_resource("pod", pod)["status"]["podIP"]
        fetch_script = f"import urllib.request as r; print(r.urlopen('http://{address}:7651/metrics').read().decode())"
        lines = self.run_remote(f'python3 -c "{fetch_script}"').splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{") and label in line)


def wait_for_output(process, stdin="", timeout_s=360):
    """Send `stdin` to `process`, assert that it exits with status 0, and return its stdout."""
    try:
        stdout, stderr = process.communicate(stdin, timeout_s)
    finally:
        process.kill()
    assert process.returncode == 0, f"{process.args[0]} {process.args[5:]} failed:\n{stdout}{stderr}"
    return stdout


def wait_until(condition, timeout_s):
    """Poll until `condition` holds, and return the elapsed seconds."""
    start_s = time.monotonic()
    while not condition():
        assert time.monotonic() - start_s < timeout_s, f"condition not met within {timeout_s} s"
        time.sleep(1)
    return time.monotonic() - start_s
