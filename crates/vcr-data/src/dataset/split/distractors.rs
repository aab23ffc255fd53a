//! Rationales to choose from, for questions that have only explanations in free text.
//!
//! As in VCR ([Zellers et al., 2019](https://arxiv.org/abs/1811.10830)), a wrong rationale is the
//! right one of another image. Explanations repeat their question's words, so the wrong ones are
//! chosen to repeat as many: the right one is to stand out neither by more nor by fewer.

use std::collections::{HashMap, HashSet};

use rayon::prelude::*;

use crate::files::Fingerprint;
use crate::text::overlap::{
    LEVELS, Lexicon, OF_CONTENT, Overlaps, WITHOUT_MINOR, WordSet, overlaps,
};
use crate::{CHOICES, Record, Sentence, Split};

const WRONG: usize = CHOICES - 1;
/// The most questions that lend each other explanations, which keeps the work linear.
const POOL_QUESTIONS: usize = 8192;
/// How much each measure of overlap matters. Content words give the most away.
const WEIGHTS: Overlaps = [2.0, 8.0, 2.0, 2.0, 2.0, 2.0, 1.0, 1.0];
/// What a rank other than the drawn one costs, where the first rank costs 1.
const RANK_COST: f32 = 0.05;

/// What [`Split::with_made_rationales`] has made.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct MadeRationales {
    /// How many questions have got rationales.
    pub questions: usize,
    /// How often the right one shares the most words with the question and its answer, by the Jaccard
    /// index and without minor words such as "the". A tie counts as a guess.
    pub word_overlap: f64,
    /// A digest of all of them, in their order.
    pub fingerprint: String,
}

impl Split {
    /// Unless it has rationales, gives each question with explanations one of those and three of
    /// other images to choose from. The same file always gives the same. A question gets fewer if the
    /// split has too few, and none if it has no explanation.
    pub fn with_made_rationales(mut self) -> Self {
        if self.has_rationales() {
            return self;
        }
        for questions in self.pools() {
            let pool = Pool::new(questions.iter().map(|&at| &self.records[at]).collect());
            let made: Vec<_> =
                (0..questions.len()).into_par_iter().map(|at| pool.rationales(at)).collect();
            for (&question, mut choices) in questions.iter().zip(made) {
                let record = &mut self.records[question];
                if choices.len() > 1 {
                    let label = (draw(record, "label") % choices.len() as u64) as usize;
                    choices.rotate_right(label);
                    record.labels.iter_mut().for_each(|labels| labels.rationale = label);
                    (record.rationale_choices, record.has_made_rationales) = (choices, true);
                }
            }
        }
        Self { sentences: Default::default(), ..self }
    }

    /// The questions with explanations, in groups that lend them to each other.
    fn pools(&self) -> Vec<Vec<usize>> {
        let (records, mut pools) = (&self.records, Vec::new());
        let mut all = Vec::from_iter(0..records.len());
        all.retain(|&at| !records[at].explanations.is_empty());
        all.sort_by_cached_key(|&at| (records[at].rationale_pool, draw(&records[at], "pool")));
        for named in all.chunk_by(|&a, &b| records[a].rationale_pool == records[b].rationale_pool) {
            let size = named.len().div_ceil(named.len().div_ceil(POOL_QUESTIONS));
            pools.extend(named.chunks(size).map(Vec::from));
        }
        pools
    }

    /// Whether its rationales were made from explanations.
    pub fn has_made_rationales(&self) -> bool {
        self.records.iter().any(|record| record.has_made_rationales)
    }

    /// `None` if it has none.
    pub fn made_rationales(&self) -> Option<MadeRationales> {
        let (mut lexicon, mut digest) = (Lexicon::new(), Fingerprint::default());
        let (mut questions, mut wins) = (0, 0.0);
        for record in self.records.iter().filter(|record| record.has_made_rationales) {
            let (query, mut scores) = (query(record, &mut lexicon), Vec::new());
            for choice in &record.rationale_choices {
                digest.add(choice.to_string());
                let words = lexicon.words(&[choice]);
                scores.push(lexicon.overlaps(&query, &words)[WITHOUT_MINOR]);
            }
            let own = scores[(draw(record, "label") % scores.len() as u64) as usize];
            if scores.iter().all(|&score| score <= own) {
                wins += 1.0 / scores.iter().filter(|&&score| score == own).count() as f64;
            }
            questions += 1;
        }
        let (word_overlap, fingerprint) = (wins / questions as f64, digest.hex());
        (questions > 0).then_some(MadeRationales { questions, word_overlap, fingerprint })
    }
}

/// A random number that depends on the question's text alone, so that the form of its file and the
/// names of its images make no difference.
fn draw(record: &Record, purpose: &str) -> u64 {
    let mut digest = Fingerprint::default();
    for sentence in [&record.question].into_iter().chain(&record.explanations) {
        digest.add(sentence.to_string());
    }
    digest.add(purpose).number()
}

fn query(record: &Record, lexicon: &mut Lexicon) -> WordSet {
    let answer = record.labels.map(|labels| &record.answer_choices[labels.answer]);
    lexicon.words(&Vec::from_iter([&record.question].into_iter().chain(answer)))
}

/// Some questions, and their explanations with an index by word.
struct Pool<'a> {
    records: Vec<&'a Record>,
    /// Of each record, as a number.
    clips: Vec<usize>,
    queries: Vec<WordSet>,
    /// For each record, the entry of each of its explanations.
    own: Vec<Vec<usize>>,
    entries: Vec<Entry<'a>>,
    lexicon: Lexicon,
    /// For each word, the entries that have it.
    postings: Vec<Vec<u32>>,
}

/// The first explanation that has a set of words.
struct Entry<'a> {
    sentence: &'a Sentence,
    record: usize,
    words: WordSet,
}

/// An entry, as it compares with a right rationale.
#[derive(Clone, Copy)]
struct Candidate {
    entry: usize,
    /// By each measure: 0 if it overlaps the query less, 1 if as much, and 2 if more.
    signs: [u8; 2 * LEVELS],
    distance: f32,
}

impl<'a> Pool<'a> {
    fn new(records: Vec<&'a Record>) -> Self {
        let (mut lexicon, mut entries, mut own) = (Lexicon::new(), Vec::new(), Vec::new());
        let (mut known, mut first_of_clip, mut clips) =
            (HashMap::new(), HashMap::new(), Vec::new());
        for (record, Record { explanations, .. }) in records.iter().enumerate() {
            clips.push(*first_of_clip.entry(records[record].clip()).or_insert(record));
            let entry = |sentence| {
                *known.entry(lexicon.words(&[sentence])).or_insert_with_key(|words| {
                    entries.push(Entry { sentence, record, words: words.clone() });
                    entries.len() - 1
                })
            };
            own.push(Vec::from_iter(explanations.iter().map(entry)));
        }
        let queries = records.iter().map(|record| query(record, &mut lexicon)).collect();
        let mut postings = vec![Vec::new(); lexicon.len()];
        for (place, entry) in (0..).zip(&entries) {
            entry.words.ids.iter().for_each(|&id| postings[id as usize].push(place));
        }
        Self { records, clips, queries, own, entries, lexicon, postings }
    }

    /// The right one first: the record's explanation that repeats its question least.
    fn rationales(&self, at: usize) -> Vec<Sentence> {
        let (record, query) = (self.records[at], &self.queries[at]);
        let own =
            self.own[at].iter().map(|&own| self.lexicon.overlaps(query, &self.entries[own].words));
        let (right, overlaps) = (record.explanations.iter().zip(own))
            .min_by(|a, b| a.1[OF_CONTENT].total_cmp(&b.1[OF_CONTENT]))
            .expect("only records with explanations are pooled");
        let rank = 1 + draw(record, "rank") % WRONG as u64;
        let wrong = choose(&self.shortlist(at, overlaps), rank as f32).into_iter().map(|wrong| {
            let Entry { sentence, record: lender, .. } = self.entries[wrong.entry];
            record.adopt(sentence, self.records[lender])
        });
        [right.clone()].into_iter().chain(wrong).collect()
    }

    /// For each way in which an entry can compare with the `right` rationale, the nearest few.
    fn shortlist(&self, at: usize, right: Overlaps) -> Vec<Candidate> {
        let (query, mut shared) = (&self.queries[at], vec![[0; LEVELS]; self.entries.len()]);
        for &id in &query.ids {
            let one = self.lexicon.count([id]);
            for &entry in &self.postings[id as usize] {
                let counts = &mut shared[entry as usize];
                *counts = std::array::from_fn(|level| counts[level] + one[level]);
            }
        }
        // Few of the ways occur, so each gets its list when it first does.
        let (mut lists, mut nearest) =
            (vec![0_u16; 3_usize.pow(right.len() as u32)], Vec::<Vec<Candidate>>::new());
        for (entry, (Entry { record, words, .. }, shared)) in
            self.entries.iter().zip(shared).enumerate()
        {
            if self.clips[*record] == self.clips[at] || self.own[at].contains(&entry) {
                continue;
            }
            let found = overlaps(shared, query, words);
            let gaps: Overlaps = std::array::from_fn(|measure| found[measure] - right[measure]);
            let signs = gaps.map(|gap| u8::from(gap >= 0.0) + u8::from(gap > 0.0));
            let distance = gaps.iter().map(|gap| gap.abs()).sum();
            let list = &mut lists[signs.iter().fold(0, |way, &sign| 3 * way + usize::from(sign))];
            if *list == 0 {
                nearest.push(Vec::new());
                *list = nearest.len() as u16;
            }
            let kept = &mut nearest[usize::from(*list) - 1];
            if kept.len() < WRONG || distance < kept[WRONG - 1].distance {
                let place = kept.partition_point(|other| other.distance <= distance);
                kept.insert(place, Candidate { entry, signs, distance });
                kept.truncate(WRONG);
            }
        }
        let mut all = nearest.concat();
        all.sort_by(|a, b| a.distance.total_cmp(&b.distance));
        all
    }
}

/// Starts with the nearest, and replaces one at a time while that lowers the cost.
fn choose(shortlist: &[Candidate], rank: f32) -> Vec<Candidate> {
    let mut chosen = Vec::from_iter(shortlist.iter().copied().take(WRONG));
    let (mut least, mut has_improved) = (cost(&chosen, rank), true);
    while std::mem::take(&mut has_improved) {
        for &candidate in shortlist {
            for slot in 0..chosen.len() {
                if chosen.iter().any(|other| other.entry == candidate.entry) {
                    break;
                }
                let before = std::mem::replace(&mut chosen[slot], candidate);
                match cost(&chosen, rank) {
                    lower if lower < least => (least, has_improved) = (lower, true),
                    _ => chosen[slot] = before,
                }
            }
        }
    }
    chosen
}

/// How often picking by overlap would win, and how far it is from having `rank` wrong ones above the
/// right one.
fn cost(wrong: &[Candidate], rank: f32) -> f32 {
    let of_measure = |(measure, weight): (usize, f32)| {
        let count = |sign| wrong.iter().filter(|own| own.signs[measure] == sign).count() as f32;
        let (ties, above) = (count(1), count(2));
        let wins = if above > 0.0 { 0.0 } else { 1.0 / (1.0 + ties) };
        weight * (wins + RANK_COST * (above + ties / 2.0 - rank).abs())
    };
    WEIGHTS.into_iter().enumerate().map(of_measure).sum()
}

impl Record {
    /// A sentence of `lender`, with its tags moved to this record's objects: to one of the same class
    /// if there is one, and first to those that this record tags.
    fn adopt(&self, sentence: &Sentence, lender: &Self) -> Sentence {
        if sentence.tagged().next().is_none() {
            return sentence.clone();
        }
        let own = self.sentences().chain(&self.explanations).flat_map(Sentence::tagged);
        let objects = if self.is_on_grid() { 0 } else { self.objects.len() as u32 };
        let mut seen = HashSet::new();
        let mut free = Vec::from_iter(own.chain(0..objects).filter(|&object| seen.insert(object)));
        let mut moved = HashMap::new();
        let mut target = |object: u32| {
            *moved.entry(object).or_insert_with(|| {
                let class = &lender.objects[object as usize];
                let place = free.iter().position(|&own| self.objects[own as usize] == *class);
                let found = free.remove(place.unwrap_or(0));
                free.push(found);
                found
            })
        };
        let mut parts = sentence.parts();
        let tags = sentence.tokens().filter_map(|token| match token {
            crate::Token::Tag(tag) => Some(tag),
            crate::Token::Word(_) => None,
        });
        for (part, tag) in parts.iter_mut().skip(1).step_by(2).zip(tags) {
            *part = if objects == 0 {
                Vec::from_iter(tag.iter().map(|&at| &*lender.objects[at as usize])).join(" and ")
            } else {
                format!("{:?}", Vec::from_iter(tag.iter().copied().map(&mut target)))
            };
        }
        Sentence::typed(&parts.concat(), objects > 0)
    }
}
