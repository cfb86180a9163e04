"""The manual's first walk in a cluster."""
from support import IMAGE, eventually
from walks import follow, steps


def test_a_cluster(installed, tmp_path):
    manifest = dict(steps("first-cluster.md"))["cat demo.yaml"]
    (tmp_path / "demo.yaml").write_text(manifest.replace("debian:12", IMAGE))

    def run(line):
        if line.startswith("kubectl apply"):
            eventually("the webhook answers", installed.webhook_answers)
        line = line.replace("gpuslice ", f"{installed.binary} ", 1)
        return installed.inside("sh", "-c", f"cd {tmp_path}; {line} 2>&1 || true").replace(IMAGE, "debian:12")

    follow("first-cluster.md", run)
