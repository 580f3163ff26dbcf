//! Fixtures, and the checks that several modules share.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use dipper_tokens::{Call, ChatFormat, Conversation, Piece, Reply, Result, Tokenizer};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

pub const FIXTURES: [&str; 4] = ["kimi", "byte-level", "byte-fallback", "metaspace"];

#[derive(Deserialize)]
pub struct Cases {
    pub texts: Vec<TextCase>,
    pub chats: Vec<ChatCase>,
}

#[derive(Deserialize)]
pub struct TextCase {
    pub text: String,
    pub ids: Vec<u32>,
    pub raw_ids: Vec<u32>,
    pub decoded: Option<String>,
}

#[derive(Deserialize)]
pub struct ChatCase {
    pub conversation: Conversation,
    pub ids: Vec<u32>,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/tokens").join(name)
}

pub fn read_json<T: DeserializeOwned>(path: PathBuf) -> T {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

pub fn cases(name: &str) -> Cases {
    read_json(fixture(name).join("cases.json"))
}

/// A copy of a fixture in which `file`, empty if it is new, has been edited.
pub fn edited<B: AsRef<[u8]>>(name: &str, file: &str, edit: impl FnOnce(String) -> B) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(|entry| entry.unwrap()) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    let path = folder.path().join(file);
    fs::write(&path, edit(fs::read_to_string(&path).unwrap_or_default())).unwrap();
    folder
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

pub struct Model {
    pub tokenizer: Tokenizer,
    pub format: ChatFormat,
}

impl Model {
    pub fn open(folder: &Path) -> Self {
        let tokenizer = Tokenizer::open(folder).unwrap();
        Self { format: ChatFormat::open(folder, &tokenizer).unwrap(), tokenizer }
    }

    pub fn render(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.format.render(conversation, &self.tokenizer)
    }

    pub fn spell(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.tokenizer.bytes_of(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn check_texts(&self, cases: &Cases) {
        assert!(!cases.texts.is_empty());
        for case in &cases.texts {
            assert_eq!(self.tokenizer.encode(&case.text).unwrap(), case.ids, "{:?}", case.text);
            assert_eq!(self.tokenizer.encode_raw(&case.text).unwrap(), case.raw_ids, "raw {:?}", case.text);
        }
    }

    pub fn check_chats(&self, cases: &Cases) {
        assert!(!cases.chats.is_empty());
        cases.chats.iter().for_each(|case| self.check_chat(&case.conversation, &case.ids));
    }

    pub fn check_chat(&self, conversation: &Conversation, expected: &[u32]) {
        let ids = self.render(conversation).unwrap();
        assert_eq!(self.spell(&ids), self.spell(expected));
        assert_eq!(ids, expected, "{}", self.spell(expected));
    }

    pub fn reply(&self, thinking: bool, stop_strings: &[&str]) -> Reply {
        let stop_strings: Vec<String> = stop_strings.iter().map(|&stop| stop.into()).collect();
        self.format.reply(&Conversation { thinking, ..Conversation::default() }, &stop_strings)
    }

    pub fn read(&self, mut reply: Reply, ids: &[u32]) -> Whole {
        let mut pieces: Vec<Piece> = ids.iter().flat_map(|&id| reply.push(id, &self.tokenizer)).collect();
        pieces.extend(reply.finish());
        let mut whole = Whole { stopped: reply.stopped(), ..Whole::default() };
        for piece in pieces {
            match piece {
                Piece::Reasoning(text) | Piece::Answer(text) if text.is_empty() => panic!("an empty piece"),
                Piece::Reasoning(text) => whole.reasoning += &text,
                Piece::Answer(text) => whole.answer += &text,
                Piece::Call(call) => whole.calls.push(call),
            }
        }
        whole
    }
}

/// All the pieces of a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Whole {
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<Call>,
    pub stopped: bool,
}
