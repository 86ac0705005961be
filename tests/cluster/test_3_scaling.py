from tests.cluster.release import wait_for_output, wait_until

# A small CPU request, so that a small node can exceed the target, and a short scale-down delay.
FAST_SCALING_SETTINGS = (
    "services.classifier.resources.requests.cpu=50m",
    "services.classifier.autoscaling.scaleDownAfterSeconds=30",
)


def test_classifiers_scale_up_share_load_and_scale_down(upgradable_release):
    def count_replicas():
        return len(upgradable_release.list_ready_pods("classifier"))

    def have_all_replicas_processed(stage):
        pods = upgradable_release.list_ready_pods("classifier")
        return len(pods) == 3 and all(
            upgradable_release.read_metric(pod, "radioscape_samples_total", stage) for pod in pods
        )

    upgradable_release.deploy(*FAST_SCALING_SETTINGS)
    wait_until(lambda: count_replicas() == 1, 240)
    load_process = upgradable_release.start_shell("python3 load.py")
    try:
        scale_up_s = wait_until(lambda: count_replicas() == 3, 240)
        streams_s = wait_until(lambda: have_all_replicas_processed("classified"), 60)
        # The existing client reaches the new replicas when its connection reaches the maximum age.
        calls_s = streams_s + wait_until(lambda: have_all_replicas_processed("called"), 180)
    finally:
        wait_for_output(load_process)
    scale_down_s = wait_until(lambda: count_replicas() == 1, 240)
    print(f"scaled up in {scale_up_s:.0f} s; all had streams after {streams_s:.0f} s, calls after {calls_s:.0f} s")
    print(f"scaled down in {scale_down_s:.0f} s")
