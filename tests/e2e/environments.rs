//! What the shim does to environments, and what it must not.

use crate::support::*;

#[test]
fn programs_may_be_started_while_another_thread_adds_variables() {
    let node = Node::with("t4");
    let program = node.compile_client("environments");
    let tenant = node.open_tenant("--memory 1Gi");
    (0..20).for_each(|_| _ = tenant.command(&program).arg("race").succeeds());
}

#[test]
fn a_child_of_vfork_needs_little_stack_and_leaves_nothing_in_its_parent() {
    let node = Node::with("t4");
    assert_eq!(
        node.run("--memory 1Gi").arg(node.compile_client("environments")).arg("vfork").succeeds(),
        "0"
    );
}

#[test]
fn each_tenant_is_a_host_of_its_own_to_nccl_and_no_child_takes_the_name_elsewhere() {
    let node = Node::with("t4");
    let program = node.compile_client("manners");
    let names = |options: &str, given: Option<&str>| {
        let mut command = node.run(options);
        let shown =
            command.arg(&program).arg("host").envs(given.map(|name| ("NCCL_HOSTID", name))).succeeds();
        Vec::from_iter(shown.lines().map(String::from))
    };
    node.gpuslice("create lasting --memory 1Gi").succeeds();
    let lasting = names("--in lasting", None);
    assert!(lasting[0].starts_with("gpuslice-") && lasting[1..] == ["none"; 2], "{lasting:?}");
    assert_eq!(names("--in lasting", None), lasting);
    assert_ne!(names("--memory 1Gi", Some(&lasting[0]))[0], lasting[0]);
    assert_eq!(names("--memory 1Gi", Some("mine")), ["mine"; 3]);
}

#[test]
fn a_card_that_is_not_the_slices_is_named_in_one_line() {
    let node = Node::with("t4,t4");
    let said = |cards: &str| {
        let mut command = node.run("--memory 1Gi --card 1");
        command.arg("env").arg(format!("CUDA_VISIBLE_DEVICES={cards}")).args([GPUSLICE, "probe", "start"]);
        text(&command.finish().stderr)
    };
    let first = "gpuslice: CUDA_VISIBLE_DEVICES names card 1, but this slice has one card, numbered 0";
    assert!(said("1").starts_with(first), "{}", said("1"));
    assert!(said("0").is_empty() && !said("").contains("CUDA_VISIBLE_DEVICES"));
}
