//! `tokenizer.json`, through the `tokenizers` crate.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use dipper_checkpoint::Config;
use serde::Deserialize;
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::decoder::Decoder;
use super::{Added, Vocabulary, shield};
use crate::settings::{TOKENIZER_CONFIG, XTML_TOKENS, added_tokens, optional_config};
use crate::{Error, Result};

pub(super) const FILE: &str = "tokenizer.json";

/// Sixteen times the largest vocabulary in use.
const ID_LIMIT: u32 = 1 << 22;

pub(super) struct JsonEncoder {
    tokenizer: tokenizers::Tokenizer,
    path: PathBuf,
}

impl JsonEncoder {
    pub(super) fn open(folder: &Path) -> Result<(Self, Vocabulary)> {
        let path = folder.join(FILE);
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::file(&path, format!("is not a valid tokenizer ({cause}); download the file again"))
        };
        let file = Config::read(&path)?;
        file.section("model")?;
        let decoder = Decoder::read(&file).map_err(|problem| Error::file(&path, problem))?;
        // The crate panics on some malformed components.
        let mut tokenizer = catch_unwind(AssertUnwindSafe(|| tokenizers::Tokenizer::deserialize(file.json())))
            .map_err(|_| damaged(&"a component is malformed"))?
            .map_err(|error| damaged(&error))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| damaged(&error))?;

        let config = optional_config(folder, TOKENIZER_CONFIG)?;
        for (id, token) in added_tokens(&config)? {
            let spelling = token.content.clone();
            if !tokenizer.get_added_vocabulary().get_vocab().contains_key(&spelling) {
                tokenizer.add_tokens([token]).map_err(|error| damaged(&error))?;
            }
            if tokenizer.token_to_id(&spelling) != Some(id) {
                let problem = format!("does not give `{spelling}` the id {id} that {TOKENIZER_CONFIG} gives it");
                return Err(Error::file(&path, problem + "; check that both belong to the same model"));
            }
        }

        let ordinary = tokenizer.get_model().get_vocab();
        let added = tokenizer.get_added_tokens_decoder();
        let last = ordinary.values().chain(added.keys()).copied().max().ok_or_else(|| damaged(&"it has no tokens"))?;
        if last >= ID_LIMIT {
            return Err(damaged(&format_args!("id {last} is beyond the limit of {ID_LIMIT}")));
        }
        let mut bytes = vec![Box::default(); last as usize + 1];
        for (token, id) in ordinary {
            bytes[id as usize] = decoder.bytes(token).into();
        }
        for (&id, token) in &added {
            bytes[id as usize] = decoder.added_bytes(token).into();
        }
        let added = added.into_iter().map(|(id, token)| {
            let special = token.special || XTML_TOKENS.contains(&token.content.as_str());
            (token.content, Added { id, special })
        });
        Ok((Self { tokenizer, path }, Vocabulary { bytes, added: added.collect(), adds_space: decoder.strips_space }))
    }

    pub(super) fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, true).map_err(|error| self.failure(&error))?.get_ids().to_vec())
    }

    pub(super) fn encode_shielded(&self, text: &str) -> Result<Vec<u32>> {
        self.run_pipeline(text).map_err(|error| self.failure(&error))
    }

    /// The crate's own steps, with hidden characters revealed once the added tokens have been cut out.
    fn run_pipeline(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        let mut splits = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        splits.normalize(|split| {
            if split.get().contains(shield::is_digit) {
                let hidden = split.get().to_owned();
                split.transform(shield::revealed(&hidden).map(|(character, width)| (character, 1 - width as isize)), 0);
            }
            Ok(())
        })?;
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        splits.tokenize(|split| tokenizer.get_model().tokenize(split.get()))?;
        Ok(splits.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    fn failure(&self, cause: &tokenizers::Error) -> Error {
        Error::file(&self.path, format!("cannot encode the text: {cause}"))
    }
}
