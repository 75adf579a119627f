//! Text from other processes stays text in the records that C and Python read, and in errors.

use crate::harness::*;

const HOSTILE: &str = "a\u{1b}[2J\nforged\r\u{9b}\u{202e}é";

#[test]
fn a_log_record_is_one_line_without_control_characters_whatever_its_fields_hold() {
    scenario(|_| {
        let warnings = Warnings::collect();
        tracing::error!(cause = %HOSTILE, "{HOSTILE}");
        let escaped = r"a\u{1b}[2J\nforged\r\u{9b}\u{202e}é";
        assert_eq!(warnings.take(), [format!("{escaped} cause={escaped}")]);
    });
}

#[test]
fn errors_spell_out_the_control_characters_of_keys_groups_labels_and_selectors() {
    scenario(|site| {
        let peer = site.peer();
        let errors = [
            peer.get([HOSTILE], &not_waiting()).unwrap_err(),
            peer.group(HOSTILE, 0, 2, Duration::ZERO).unwrap_err(),
            tensorwire::Labels::new([("key", HOSTILE)]).unwrap_err(),
            tensorwire::Labels::new([(HOSTILE, "value")]).unwrap_err(),
            HOSTILE.parse::<tensorwire::Selector>().unwrap_err(),
            HOSTILE.parse::<tensorwire::Resources>().unwrap_err(),
        ];
        for error in errors {
            assert_eq!(tensorwire::printable(error.message()), error.message());
        }
    });
}
