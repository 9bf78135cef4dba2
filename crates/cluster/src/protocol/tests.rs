//! The code against `scheduler.proto`, and values against their trip over the wire.

use std::fmt::Debug;

use prost::Message;
use prost_build::Module;

use super::wire::Malformed;
use super::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/proto");

#[test]
fn the_checked_in_messages_are_the_generated_ones() {
    let contract = protox::compile(["scheduler.proto"], [FOLDER]).unwrap().file.remove(0);
    let module = Module::from_protobuf_package_name(contract.package());
    let mut config = prost_build::Config::new();
    config.btree_map(["."]).disable_comments(["."]);
    let generated = &config.generate(vec![(module.clone(), contract)]).unwrap()[&module];
    let path = format!("{FOLDER}/generated.rs");
    if std::env::var_os("UPDATE_PROTO").is_some() {
        std::fs::write(&path, generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == *generated,
        "generated.rs is out of date: run UPDATE_PROTO=1 cargo test -p ortet-cluster generated"
    );
}

#[test]
fn the_calls_are_the_methods_of_the_service() {
    let contract = protox::compile(["scheduler.proto"], [FOLDER]).unwrap().file.remove(0);
    let (package, service) = (contract.package(), &contract.service[0]);
    let short = |name: &str| name.rsplit('.').next().unwrap().to_owned();
    let methods = service.method.iter().map(|method| {
        let path = format!("/{package}.{}/{}", service.name(), method.name());
        [path, short(method.input_type()), short(method.output_type())]
    });
    assert_eq!(methods.collect::<Vec<_>>(), METHODS);
}

fn assert_arrives<M: Message + Default, T: Wire<M> + Clone + Debug>(value: T) {
    let bytes = value.clone().into_wire().encode_to_vec();
    let arrived = T::from_wire(M::decode(&bytes[..]).unwrap()).unwrap();
    assert_eq!(format!("{arrived:?}"), format!("{value:?}"));
}

fn binding(state: BindingState) -> Binding {
    let (node, team, class) = ("n0".into(), "team".into(), Some(String::new()));
    Binding { node, team, state, vcpus: 2, memory_mib: 512, class, runtime: None, moves: 3 }
}

#[test]
fn every_alternative_arrives_as_it_was_sent() {
    let lost = BindingState::Lost("2026-01-02T03:04:05.123456789Z".parse().unwrap());
    for state in [BindingState::Running, BindingState::Paused, lost] {
        assert_arrives::<proto::Binding, _>(binding(state));
    }
    let quotas = [Resource::Sandboxes, Resource::Vcpus, Resource::MemoryMib]
        .map(|resource| Refusal::Quota { limit: 0, resource });
    for refusal in quotas.into_iter().chain([Refusal::Moved, Refusal::Lost]) {
        assert_arrives::<proto::RefusedChange, _>(("id".to_owned(), refusal));
    }
    let endpoint = NodeEndpoint { node: "n0".into(), address: "[::1]:8000".parse().unwrap() };
    for home in [Home::At(endpoint), Home::Away(String::new()), Home::Unknown] {
        assert_arrives::<proto::FindHomeResponse, _>(home);
    }
}

#[test]
fn zero_and_empty_do_not_arrive_as_absent() {
    assert_arrives::<proto::Quota, _>(Quota { sandboxes: Some(0), ..Quota::default() });
    for bindings in [None, Some(Vec::<(String, Binding)>::new())] {
        assert_arrives::<proto::AuditResponse, _>(bindings);
    }
    let teams = [("locked-out".to_owned(), Vec::new())].into();
    assert_arrives::<proto::Runtimes, _>(Runtimes { teams, ..Runtimes::default() });
}

#[test]
fn a_message_with_a_missing_or_invalid_part_is_refused() {
    let sent: proto::Binding = binding(BindingState::Running).into_wire();
    let stateless = Binding::from_wire(proto::Binding { state: None, ..sent });
    assert_eq!(stateless, Err(Malformed::Missing("BindingState")));
    let endpoint = proto::NodeEndpoint { node: "n0".into(), address: "host".into() };
    assert_eq!(NodeEndpoint::from_wire(endpoint), Err(Malformed::Invalid("SocketAddr")));
}
