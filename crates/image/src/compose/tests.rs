use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::model::Model;
use super::start::wrapper;
use crate::Project;

fn model(services: Value) -> Model {
    Model::parse(json!({"services": services}).to_string().as_bytes()).unwrap()
}

#[test]
fn what_a_vm_cannot_give_is_refused_by_name() {
    let bind = |source| json!({"volumes": [{"type": "bind", "source": source}]});
    for (service, why) in [
        (
            json!({"deploy": {"resources": {"reservations": {"devices": [{"driver": "nvidia"}]}}}}),
            "a GPU",
        ),
        (json!({"runtime": "nvidia"}), "a GPU"),
        (json!({"devices": ["/dev/kvm:/dev/kvm"]}), "the host device /dev/kvm"),
        (bind("/home/me/data"), "the host path /home/me/data"),
        (bind("/projects"), "the host path /projects"),
        (json!({"build": {"context": "/"}}), "the host path /,"),
        (json!({"build": {"context": "/project", "ssh": ["default"]}}), "build.ssh"),
        (json!({"platform": "linux/arm64"}), "linux/arm64"),
    ] {
        let error = model(json!({"db": service})).check().unwrap_err().to_string();
        assert!(error.starts_with("the service db: ") && error.contains(why), "{error}");
    }
    for service in
        [bind("/project/data"), bind("/var/run/docker.sock"), json!({"devices": ["/dev/fuse"]})]
    {
        model(json!({"db": service})).check().unwrap();
    }
}

#[test]
fn commands_go_to_the_named_service_or_to_the_one_that_frameworks_mean() {
    let main = |names: &[&str], asked| {
        model(names.iter().map(|name| (*name, json!({}))).collect()).main_service(asked)
    };
    assert_eq!(main(&["db", "default", "main"], None).unwrap().unwrap(), "main");
    assert_eq!(main(&["db", "default"], None).unwrap().unwrap(), "default");
    assert_eq!(main(&["db"], None).unwrap().unwrap(), "db");
    assert_eq!(main(&["db", "main"], Some("db")).unwrap().unwrap(), "db");
    assert_eq!(main(&["db", "web"], None).unwrap(), None);
    assert!(main(&["db"], Some("web")).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_variable_reaches_compose_as_text(value in r#"['"$`\\ a\n;(){}]{0,12}"#) {
        let project = Project { env: [("V".into(), value.clone())].into(), ..Project::default() };
        let script = wrapper(&project).replace("cd /project", "true").replace("'docker' 'compose'", "sh -c 'printf %s \"$V\"'");
        let printed = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        prop_assert_eq!(printed, value.as_bytes());
    }
}
