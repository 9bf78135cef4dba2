use proptest::prelude::*;

use super::parse::{Form, parse};
use super::*;
use crate::ImageConfig;
use crate::testing::seeded;

fn instructions(body: &str) -> Vec<Instruction> {
    let stage = parse(&format!("FROM x\n{body}")).unwrap().stages.remove(0);
    stage.instructions.into_iter().map(|(_, instruction)| instruction).collect()
}

/// What the one `RUN` in `body` executes.
fn argv(body: &str) -> Vec<String> {
    let [Instruction::Run(form, heredocs, _)] = &instructions(body)[..] else { panic!("{body}") };
    stage::command(&ImageConfig::default(), form, heredocs, Variables::new()).argv
}

#[test]
fn continued_lines_are_joined_over_comments_and_blank_lines() {
    assert_eq!(
        argv("run a \\  \n # note\n\n  && b # kept\n"),
        ["/bin/sh", "-c", "a   && b # kept"]
    );
    assert_eq!(argv("RUN [\"a\", \\\n \"$b\"]"), ["a", "$b"]);
    assert_eq!(argv("RUN [ -f x ]")[2], "[ -f x ]");
}

#[test]
fn here_documents_reach_the_shell_or_their_interpreter() {
    assert_eq!(argv("RUN <<EOF\na \\\n# b\nEOF")[2], "a \\\n# b\n");
    assert_eq!(
        argv("RUN cat <<-A >a && cat << 'B' >b\n\t1\n\tA\nFROM y\nB")[2],
        "cat <<-A >a && cat << 'B' >b\n1\nA\nFROM y\nB"
    );
    assert_eq!(
        argv("RUN <<EOF\n#!/usr/bin/env python3\npass\nEOF"),
        ["/usr/bin/env", "python3", crate::command::SCRIPT_PATH]
    );
    for plain in ["echo '<<A' \"x <<B\"", "echo $((1 << 4))", "cat <<<word"] {
        assert_eq!(argv(&format!("RUN {plain}"))[2], plain);
    }
}

#[test]
fn both_forms_of_env_are_read_and_an_entrypoint_can_be_cleared() {
    let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    assert_eq!(
        instructions("ENV A=\"1 2\" B=x\\ y C=\nENV D  e=f g\nENTRYPOINT []"),
        [
            Instruction::Env(vec![pair("A", "\"1 2\""), pair("B", "x\\ y"), pair("C", "")]),
            Instruction::Env(vec![pair("D", "e=f g")]),
            Instruction::Entrypoint(Form::Exec(Vec::new())),
        ]
    );
}

#[test]
fn a_trigger_is_read_as_the_instruction_that_it_holds() {
    let inner = "COPY --exclude=\"a b\" --exclude=c <<-'A' d /e\n\tFROM $y\n\tA";
    let [Instruction::OnBuild(trigger)] = &instructions(&format!("onbuild {inner}"))[..] else {
        panic!()
    };
    let (_, read) = parse::parse_triggers(std::slice::from_ref(trigger)).unwrap().remove(0);
    assert!(matches!(&read, Instruction::Copy(copy) if copy.exclude == ["a b", "c"]));
    assert_eq!([read], *instructions(inner));
    assert!(parse::parse_triggers(&["RUN a\nFROM y".into()]).unwrap_err().contains("FROM"));
}

#[test]
fn line_ends_and_a_byte_order_mark_change_nothing() {
    let text = "# escape=`\nFROM x\nRUN a `\n b\nCOPY <<EOF /c\nd\nEOF\n";
    let read = |text: &str| format!("{:?}", parse(text).unwrap());
    assert!(read(text).contains("a  b"));
    for end in ["\r\n", "\r"] {
        assert_eq!(read(&format!("\u{feff}{}", text.replace('\n', end))), read(text));
    }
}

#[test]
fn what_is_wrong_or_not_implemented_is_refused_with_its_line() {
    for (text, expected) in [
        ("", "line 1: there is no FROM"),
        ("RUN a", "line 1: only ARG may come before"),
        ("FROM x\n\nRUN --mount=type=ssh b", "line 3: RUN --mount=type=ssh is not supported"),
        ("FROM x\nRUN --mount=type=cache,target=/a,from=y b", "has the option from, which is not"),
        ("FROM x\nRUN --mount=type=cache b", "the mount needs a target"),
        ("FROM x\nHEALTHCHECK --interval=5 CMD a", "--interval needs a time such as"),
        ("FROM x\nHEALTHCHECK a", "takes NONE, or CMD and a command"),
        ("FROM x\nRUN --network=none a", "line 2: RUN --network=none is not supported"),
        ("FROM x\nADD --parents a b", "ADD --parents is not supported"),
        ("FROM x\nCOPY --parents=maybe a b", "--parents is either true or false"),
        ("FROM x\nCOPY a", "needs a source and a destination"),
        ("FROM x\nONBUILD onbuild RUN a", "line 2: ONBUILD cannot hold ONBUILD"),
        ("FROM x\nRUM a", "RUM is not an instruction"),
        ("FROM x\nENV A", "A is not of the form name=value"),
        ("FROM x\nRUN <<EOF\na", "line 2: the here-document EOF does not end"),
        ("FROM x AS a\nFROM y as A", "a stage called a already"),
        ("# syntax=other/frontend\nFROM x", "the syntax other/frontend is not supported"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn only_the_stages_that_the_target_needs_are_built() {
    let text = "ARG B=alpine\nARG TOOLS=tools\nFROM $B AS alpine\nFROM x AS tools\n\
        FROM --platform=linux/arm64 y AS other\nFROM alpine\nCOPY --from=$TOOLS a b\nCOPY --from=z a b";
    let plan = Plan::new(text, &Variables::new()).unwrap();
    assert_eq!(plan.needed(None).unwrap(), [0, 1, 3].into());
    assert_eq!(plan.needed(Some("TOOLS")).unwrap(), [1].into());
    assert_eq!(plan.base(0).unwrap(), Origin::Image("alpine".into()));
    assert!(plan.needed(Some("other")).unwrap_err().to_string().contains("linux/arm64"));

    let plan = Plan::new(text, &[("B".into(), "debian".into())].into()).unwrap();
    assert_eq!(plan.base(0).unwrap(), Origin::Image("debian".into()));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_gives_stages_or_an_error_on_one_of_its_lines(
        body in r#"((RUN|COPY|ENV|ARG|FROM|CMD|ONBUILD|#)? ([ \t"'\\$=é{}\[\]:#%/A-]|<<|--from=|\$\{A){0,12}\n){0,4}"#,
    ) {
        let text = format!("ARG A=é.é\nFROM x\n{body}");
        match parse(&text) {
            Ok(file) => prop_assert_eq!(&file.stages[0].from, "x"),
            Err(error) => prop_assert!((3..=text.lines().count()).contains(&error.line)),
        }
        let lookup = |_: &str| Some("é.é".to_owned());
        let quoted = format!("'{}'", body.replace('\'', ""));
        prop_assert_eq!(expand(&quoted, Syntax::Word('\\'), &lookup).unwrap(), body.replace('\'', ""));
        if let Ok(expanded) = expand(&body, Syntax::Word('\\'), &lookup) {
            prop_assert!(body.contains('$') || expanded.len() <= body.len());
        }
    }
}
