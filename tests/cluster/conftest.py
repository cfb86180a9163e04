import pytest
from support import SYSTEM, Cluster, eventually


def pytest_collection_modifyitems(items):
    """The longest files start first."""
    items.sort(key=lambda item: item.path.stem not in ("test_nodes", "test_gitops", "test_operations", "test_pods"))


@pytest.fixture(scope="module")
def bare_cluster():
    """A new one for each file of tests."""
    cluster = Cluster()
    try:
        cluster.up()
        yield cluster
    finally:
        cluster.down()


@pytest.fixture(scope="module")
def installed(bare_cluster):
    bare_cluster.install()
    return bare_cluster


@pytest.fixture
def cluster(installed, request):
    """With the pool enabled and its cards empty."""
    installed.enable()
    eventually("the webhook answers", installed.webhook_answers)
    failures = request.session.testsfailed
    yield installed
    if request.session.testsfailed > failures:
        warnings = "get events -A --field-selector=type=Warning,reason!=MissingClusterDNS --sort-by=.lastTimestamp"
        print(installed.kubectl(warnings)[-1500:], installed.kubectl("get pods"))
        print(installed.kubectl(f"logs -n {SYSTEM} --tail=10 daemonset/gpuslice-node"))
        # What it has left in other namespaces would fail the tests after it.
        installed.kubectl(f"delete deployments,pods -A --field-selector=metadata.namespace!={SYSTEM}")
    installed.clear()
