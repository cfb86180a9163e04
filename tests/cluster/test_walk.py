"""The manual's first walk in a cluster."""
from support import IMAGE, POOL
from walks import follow, steps


def test_a_cluster(installed, tmp_path):
    manifest = dict(steps("first-cluster.md"))["cat demo.yaml"]
    (tmp_path / "demo.yaml").write_text(manifest.replace("debian:12", IMAGE))

    def run(line):
        line = line.replace("gpuslice ", f"{installed.binary} ", 1)
        return installed.inside("sh", "-c", f"cd {tmp_path}; {line} 2>&1 || true").replace(IMAGE, "debian:12")

    follow("first-cluster.md", run)


def test_enabling_a_pool_says_when_the_webhook_does_not_answer(cluster):
    with cluster.webhook_down():
        assert "the webhook does not take a trial pod" in cluster.gpuslice(f"pool enable {POOL}")
    assert "webhook" not in cluster.gpuslice(f"pool enable {POOL}")
