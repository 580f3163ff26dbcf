//! Chooses the next token from the logits.

mod odds;
mod portable;
mod settings;

use crate::{Error, Guide, Result};
pub use odds::log_probabilities;
use portable::{Generator, WEIGHT_BITS, weight};
pub use settings::Sampling;

/// So that the sum of all weights fits in 64 bits.
const VOCABULARY_LIMIT: usize = 1 << (63 - WEIGHT_BITS);

/// Chooses the tokens of one sequence. It allocates only at its first token, and takes time linear in the vocabulary.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    generator: Generator,
    guide: Option<Guide>,
    /// The distinct ids of the prompt and the reply in ascending order, each with its count in the reply.
    seen: Vec<(u32, u32)>,
    /// By id: the logits after penalties.
    scores: Vec<f32>,
    /// By id: probabilities in fixed point, not normalised.
    weights: Vec<u64>,
    /// The tokens that have passed the filters so far, in no order.
    candidates: Vec<Rank>,
}

/// A token's place in the order of descending score, and of ascending id among equal scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(u64);

impl Rank {
    fn new(score: f32, id: usize) -> Self {
        // Adding zero makes the two zeros one.
        let bits = (score + 0.0).to_bits();
        let descending = if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits };
        Self((u64::from(descending) << 32) | id as u64)
    }

    fn id(self) -> usize {
        self.0 as u32 as usize
    }
}

impl Sampler {
    /// Checks the settings. `prompt` counts towards the repetition penalty.
    pub fn new(settings: Sampling, prompt: &[u32]) -> Result<Self> {
        settings.check()?;
        let mut seen: Vec<_> = prompt.iter().map(|&id| (id, 0)).collect();
        seen.sort_unstable();
        seen.dedup();
        let generator = Generator(settings.seed);
        Ok(Self {
            settings,
            generator,
            guide: None,
            seen,
            scores: Vec::new(),
            weights: Vec::new(),
            candidates: Vec::new(),
        })
    }

    /// Chooses only tokens that `guide` allows.
    pub fn guided(self, guide: Guide) -> Self {
        Self { guide: Some(guide), ..self }
    }

    /// Chooses a token, and remembers it for the penalties. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        check(logits)?;
        if self.scores.len() != logits.len() {
            self.seen.reserve(logits.len());
            self.scores.resize(logits.len(), 0.0);
            self.weights.resize(logits.len(), 0);
            self.candidates.reserve(logits.len());
        }
        self.scores.copy_from_slice(logits);
        self.penalise();
        if let Some(guide) = &mut self.guide {
            guide.restrict(&mut self.scores)?;
        }

        let best = maximum(&self.scores);
        let id = match self.settings.temperature {
            _ if best == f32::NEG_INFINITY => None,
            0.0 => self.scores.iter().position(|&score| score == best),
            _ => self.draw(best),
        };
        let id = id.ok_or_else(|| Error::Logits("every logit is minus infinity".into()))? as u32;
        match self.seen.binary_search_by_key(&id, |&(id, _)| id) {
            Ok(index) => self.seen[index].1 += 1,
            Err(index) => self.seen.insert(index, (id, 1)),
        }
        self.guide.as_mut().map_or(Ok(()), |guide| guide.advance(id))?;
        Ok(id)
    }

    fn penalise(&mut self) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let [repetition, presence, frequency] =
            [repetition_penalty, presence_penalty, frequency_penalty].map(f64::from);
        for &(id, count) in &self.seen {
            let Some(score) = self.scores.get_mut(id as usize).filter(|score| score.is_finite()) else { continue };
            let logit = f64::from(*score);
            let repeated = if logit > 0.0 { logit / repetition } else { logit * repetition };
            let penalty = if count > 0 { presence + frequency * f64::from(count) } else { 0.0 };
            *score = ((repeated - penalty) as f32).clamp(f32::MIN, f32::MAX);
        }
    }

    fn draw(&mut self, best: f32) -> Option<usize> {
        let Sampling { temperature, min_p, .. } = self.settings;
        for (slot, score) in self.weights.iter_mut().zip(&self.scores) {
            *slot = weight((score - best) / temperature);
        }
        self.keep_likeliest();
        let lightest = (f64::from(min_p) * (1u64 << WEIGHT_BITS) as f64) as u64;
        self.candidates.retain(|rank| self.weights[rank.id()] >= lightest);

        // The walk is in the order of ids, since the candidates' order depends on the library's choice of pivots.
        let last = *self.candidates.iter().max()?;
        let point = self.generator.below(mass(&self.candidates, &self.weights));
        let mut sum = 0;
        self.weights.iter().zip(&self.scores).enumerate().position(|(id, (&weight, &score))| {
            sum += weight * u64::from((weight >= lightest) & (Rank::new(score, id) <= last));
            sum > point
        })
    }

    /// Fills `candidates` with the tokens that pass top-k and top-p.
    fn keep_likeliest(&mut self) {
        let Sampling { top_k, top_p, .. } = self.settings;
        let mut total: u64 = self.weights.iter().sum();
        // Tokens below this weigh less together than top-p drops, so most of the vocabulary is never ranked.
        let floor =
            if top_k == 0 { ((1.0 - f64::from(top_p)) * total as f64) as u64 / self.weights.len() as u64 } else { 0 };
        let floor = floor.clamp(1, 1 << WEIGHT_BITS);
        let heavy = self.weights.iter().zip(&self.scores).enumerate().filter(|&(_, (&weight, _))| weight >= floor);
        self.candidates.clear();
        self.candidates.extend(heavy.map(|(id, (_, &score))| Rank::new(score, id)));

        if (1..self.candidates.len()).contains(&top_k) {
            self.candidates.select_nth_unstable(top_k);
            self.candidates.truncate(top_k);
            total = mass(&self.candidates, &self.weights);
        }
        if top_p < 1.0 {
            let needed = (f64::from(top_p) * total as f64).ceil() as u64;
            let last = select_by_mass(&mut self.candidates, &self.weights, needed);
            self.candidates.truncate(last + 1);
        }
    }
}

fn mass(candidates: &[Rank], weights: &[u64]) -> u64 {
    candidates.iter().map(|rank| weights[rank.id()]).sum()
}

/// Finds the place, in sorted order, at which the sum of the weights reaches `needed`, or else the last place.
/// The candidate there is put in its place, and the better ones before it. Each round halves the range.
fn select_by_mass(candidates: &mut [Rank], weights: &[u64], mut needed: u64) -> usize {
    let (mut start, mut end) = (0, candidates.len());
    while end - start > 1 {
        let middle = start.midpoint(end);
        candidates[start..end].select_nth_unstable(middle - start);
        let better = mass(&candidates[start..middle], weights);
        if better >= needed {
            end = middle;
        } else {
            (start, needed) = (middle, needed - better);
        }
    }
    start
}

fn check(logits: &[f32]) -> Result<()> {
    if !(1..=VOCABULARY_LIMIT).contains(&logits.len()) {
        return Err(Error::Logits(format!("there are {} logits, not 1 to {VOCABULARY_LIMIT}", logits.len())));
    }
    // Without an early exit the usual case is vectorised.
    let usable = |logit: f32| logit < f32::INFINITY;
    if logits.iter().fold(true, |all, &logit| all & usable(logit)) {
        return Ok(());
    }
    let id = logits.iter().take_while(|&&logit| usable(logit)).count();
    Err(Error::Logits(format!("the logit of id {id} is {}", logits[id])))
}

fn maximum(scores: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (chunks, rest) = scores.as_chunks::<16>();
    let lanes =
        chunks.iter().fold([f32::NEG_INFINITY; 16], |lanes, chunk| std::array::from_fn(|i| larger(lanes[i], chunk[i])));
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}
