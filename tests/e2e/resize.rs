use crate::support::*;

fn slice(node: &Node, key: &str) -> serde_json::Value {
    node.tenants()[0]["slices"][0][key].clone()
}

#[test]
fn a_running_program_meets_its_new_quota() {
    let node = Node::with("h100");
    let mut puppet =
        node.own("--memory 1Gi --name job", "probe puppet").stderr(std::process::Stdio::null()).background();
    while puppet.ask("take plain").0 {}
    node.gpuslice("resize job --memory 4Gi").succeeds();
    assert!((0..16).all(|_| puppet.ask("take plain").0));
    let used = slice(&node, "memory_used_bytes").as_u64().unwrap().div_ceil(MIB);
    let refusal = node.gpuslice("resize job --memory 2Gi --core 5").refuses();
    assert!(refusal.contains(&format!("holds {used} MiB on card 0, more than 2 GiB")), "{refusal}");
    assert!(slice(&node, "core_percent").is_null() && slice(&node, "memory_quota_bytes") == 4096 * MIB);
    node.gpuslice(&format!("resize job --memory {used}Mi")).succeeds();
    assert_eq!(puppet.ask("take plain"), (false, 0));
}

#[test]
fn a_running_program_meets_its_new_share() {
    let node = Node::with("h100");
    let mut worker = node.own("--memory 1Gi --core 2 --name job", "worker load mid").background();
    worker.json();
    for larger in ["60", "none"] {
        node.gpuslice(&format!("resize job --core {larger}")).succeeds();
        eventually("it passes its old share", || share(&mut worker) > 10.0);
        node.gpuslice("resize job --core 3%").succeeds();
        share(&mut worker);
        assert_held(&mut worker, 3.0, larger);
    }
}

#[test]
fn growth_is_checked_on_every_card_and_outlasts_the_daemon() {
    let mut node = Node::with("t4,t4");
    let _job = node.idler("--memory 2Gi --core 10 --cards 2 --name job");
    let mut other = node.run("--memory 10Gi --core 70");
    let mut other =
        other.env("CUDA_VISIBLE_DEVICES", "1").args(["sh", "-c", "echo in; exec cat"]).background();
    other.line();
    let refusal = |words: &str| node.gpuslice(&format!("resize {words}")).refuses();
    assert!(refusal("job --memory 8Gi").contains("card 1 has"));
    assert!(refusal("job --memory 3Gi --core 31").contains("20% of its time free, so the share can be 30%"));
    assert!(refusal("job").contains("--memory, --core"));
    assert!(refusal("job --core 0").contains("`none`"));
    assert!(refusal("nobody --core 1").contains("no tenant"));
    assert_eq!(slice(&node, "memory_quota_bytes"), 2048 * MIB);
    node.gpuslice("resize job --memory 3Gi --core 30").succeeds();
    node.start("--simulate t4,t4");
    let card = &node.status()["cards"][1];
    assert!(card["core_booked_percent"] == 100 && card["memory_booked_bytes"] == 13 * 1024 * MIB, "{card}");
}

#[test]
fn a_shrink_that_races_with_allocations_never_leaves_the_tenant_over_quota() {
    let node = Node::with("h100");
    for round in 0..10 {
        let options = format!("--memory 8Gi --name job{round}");
        let mut puppet = node.own(&options, "probe puppet").stderr(std::process::Stdio::null()).background();
        puppet.ask("look");
        let mut resize = node
            .gpuslice(&format!("resize job{round} --memory 1500Mi"))
            .stderr(std::process::Stdio::null())
            .background();
        while resize.child.try_wait().unwrap().is_none() {
            puppet.ask("take plain");
            std::thread::sleep(std::time::Duration::from_micros(round * 500));
        }
        let [used, quota] = ["memory_used_bytes", "memory_quota_bytes"].map(|key| slice(&node, key).as_u64());
        assert!(used <= quota, "{used:?} of {quota:?}");
    }
}
