//! From a preset, a file and overrides to settings.

use std::io::Read;
use std::mem::discriminant;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::{Table, Value};

use super::keys::suggestion;
use super::{FORMAT_VERSION, ObjectSettings, Pooling, Settings, TextInput};

/// The longest settings or study file.
const MAX_FILE_BYTES: u64 = 1 << 20;
/// What marks a file as a run's own. One that a person has written changes only a few sections.
const STORED_KEYS: [&str; 8] =
    ["format_version", "objects", "text", "model", "align", "train", "optimizer", "schedule"];
pub(crate) const FIT: &str = "train.fit_micro_batch";

impl Settings {
    /// `scenes-vanilla` for generated scenes, and `siglip` for any other dataset.
    pub(crate) fn default_preset(data: &Path) -> &'static str {
        let is_generated =
            vcr_data::SPLITS.iter().any(|split| vcr_data::Split::is_generated(data, split));
        if is_generated { "scenes-vanilla" } else { "siglip" }
    }

    /// Reads a TOML file that names a `preset` and changes some of its settings. A run's
    /// `config.toml` names every setting that its release had, so it takes any other from the
    /// defaults, and nothing from today's preset.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut table: Table = read_toml(path)?;
            let is_stored = STORED_KEYS.iter().all(|&key| table.contains_key(key));
            if let Some(version) = table.remove("format_version").map(whole_if_possible) {
                ensure!(
                    version.is_integer(),
                    "`format_version` must be a whole number, without quotes"
                );
                ensure!(
                    (1..=FORMAT_VERSION).any(|known| version == known.into()),
                    "`format_version` is {version}, and this release reads 1 to {FORMAT_VERSION}; upgrade it"
                );
            }
            let Some(Value::String(preset)) = table.remove("preset") else {
                bail!(
                    "`preset` is missing; begin the file with a line such as preset = \"vanilla\""
                );
            };
            let changes = leaves(table.clone());
            if let Some((_, kind)) = changes.iter().find(|leaf| is_stored && leaf.0 == "model.kind")
            {
                let defaults = Self::defaults(&preset, kind.clone())?;
                return changes
                    .into_iter()
                    .try_fold(defaults, |all, (key, value)| all.replace(&key, value));
            }
            Self::preset(&preset)?.with_table(table)
        };
        read().with_context(|| path.display().to_string())
    }

    fn defaults(preset: &str, kind: Value) -> Result<Self> {
        let table = toml::toml! {
            format_version = FORMAT_VERSION
            preset = preset
            [model]
            kind = kind
        };
        table
            .try_into()
            .map_err(|error: toml::de::Error| anyhow!("setting `model.kind`: {}", error.message()))
    }

    /// Changes one setting, such as `("align.lambda", "0.5")`. Text needs no quotes.
    pub fn with(self, key: &str, value: &str) -> Result<Self> {
        let is_text =
            leaves(Table::try_from(&self)?).iter().any(|leaf| leaf.0 == key && leaf.1.is_str());
        let parsed = value.parse::<Value>().ok().filter(|parsed| parsed.is_str() == is_text);
        self.with_value(key, parsed.unwrap_or_else(|| value.into()))
    }

    pub(crate) fn with_value(mut self, key: &str, value: Value) -> Result<Self> {
        self.train.fit_micro_batch &= key != "train.micro_tokens";
        if key == "text.model"
            && value.as_str().is_some_and(|name| !is_same_model(name, &self.text.model))
        {
            self.model.forget_model();
        }
        self.replace(key, value)
    }

    /// Makes several changes, in which their order does not matter.
    pub(crate) fn with_all(self, changes: &[(String, String)]) -> Result<Self> {
        let mut changes = Vec::from_iter(changes);
        changes.sort_by_key(|(key, _)| turn_of(key));
        changes.into_iter().try_fold(self, |settings, (key, value)| settings.with(key, value))
    }

    pub(crate) fn with_table(self, table: Table) -> Result<Self> {
        let mut changes = leaves(table);
        changes.sort_by_key(|(key, _)| turn_of(key));
        changes
            .into_iter()
            .try_fold(self, |settings, (key, value)| settings.with_value(&key, value))
    }

    /// The preset for a pretrained model of this `model_type`, if one is built around it.
    pub(crate) fn preset_for(model_type: &str) -> Option<&'static str> {
        match model_type {
            "siglip" => Some("siglip"),
            "idefics3" | "smolvlm" => Some("smolvlm"),
            "qwen3_vl" => Some("qwen3-vl-2b"),
            _ => None,
        }
    }

    /// Sets every part that comes from the pretrained model `name`.
    pub(crate) fn with_model(mut self, name: &str, model_type: &str) -> Result<Self> {
        match self.text.input {
            TextInput::Sentences if self.objects.encoder == ObjectSettings::NONE => {}
            TextInput::Sentences => self.objects.encoder = name.into(),
            TextInput::Pieces | TextInput::Features if model_type == "bert" => {}
            TextInput::Chat => {}
            _ => return self.with_value("objects.encoder", name.into()),
        }
        self.with_value("text.model", name.into())
    }

    /// Whether a GPU's memory takes the place of `train.micro_tokens`: only where that is a limit
    /// which the preset has chosen for a CPU.
    pub(crate) fn fits_micro_batch(&self) -> bool {
        let tokens = self.train.micro_tokens;
        let is_presets =
            Self::preset(&self.preset).is_ok_and(|own| own.train.micro_tokens == tokens);
        self.train.fit_micro_batch && tokens > 0 && is_presets
    }

    fn replace(self, key: &str, value: Value) -> Result<Self> {
        let mut table = Table::try_from(&self)?;
        let (section, name) = key.split_once('.').unwrap_or(("", key));
        let Some(slot) = table.get_mut(section).and_then(|section| section.get_mut(name)) else {
            bail!("unknown setting `{key}`; {}", suggestion(table, key));
        };
        // A kind may have had another name in a stored run.
        let is_own_kind = || {
            let named = Table::from_iter([("kind".into(), value.clone())]).try_into();
            named.is_ok_and(|named| discriminant(&named) == discriminant(&self.model))
        };
        ensure!(
            key != "model.kind" || is_own_kind(),
            "setting `model.kind` comes with the preset; choose a preset of that model"
        );
        *slot = match (&slot, value) {
            (Value::Integer(_) | Value::Array(_), value) => whole_if_possible(value),
            (_, value) => value,
        };
        table
            .try_into()
            .map_err(|error: toml::de::Error| anyhow!("setting `{key}`: {}", error.message()))
    }

    /// Starts from one of our runs, or from a checkpoint of the original implementation. A VL-BERT
    /// takes its region features from the CNN in the latter, unless another encoder than the
    /// preset's was chosen.
    pub fn with_init(mut self, file: &Path) -> Result<Self> {
        self.train.init = file.to_str().context("the checkpoint's path is not UTF-8")?.into();
        let is_presets = self.objects.encoder == Self::preset(&self.preset)?.objects.encoder;
        if is_presets
            && crate::run::folder_of(file).is_none()
            && self.objects.pooling == Pooling::Mask
        {
            self.objects.encoder = self.train.init.clone();
        }
        Ok(self)
    }

    /// A run must find its local files again from any working directory.
    pub(crate) fn with_absolute_paths(mut self) -> Result<Self> {
        let Self { objects, text, train, .. } = &mut self;
        let resnet = (!objects.is_built_in()).then_some(&mut objects.encoder);
        let bert = (text.input != TextInput::Learnt).then_some(&mut text.model);
        let names = resnet.into_iter().chain(bert).chain([&mut train.init]);
        for name in names.filter(|name| Path::new(name).exists()) {
            let path = std::path::absolute(&name)?.into_os_string().into_string();
            *name = path.map_err(|path| anyhow!("{} is not UTF-8; rename it", path.display()))?;
        }
        Ok(self)
    }
}

/// A setting that changes another comes before it.
fn turn_of(key: &str) -> bool {
    !["text.model", "train.micro_tokens"].contains(&key)
}

/// Whatever their revisions, and however a folder is spelt.
fn is_same_model(name: &str, other: &str) -> bool {
    let [own, other] = [name, other].map(|name| {
        Path::new(name).canonicalize().unwrap_or(name.split('@').next().unwrap_or(name).into())
    });
    own == other
}

/// For what is shared: a local file keeps only its last name.
pub(crate) fn without_folders(name: &str) -> String {
    let path = Path::new(name);
    if path.is_absolute() {
        format!("./{}", path.file_name().unwrap_or_default().display())
    } else {
        name.into()
    }
}

/// pandas and spreadsheets write 3 as 3.0.
pub(crate) fn whole_if_possible(value: Value) -> Value {
    match value {
        Value::Float(number) if number as i64 as f64 == number => (number as i64).into(),
        Value::Array(values) => {
            values.into_iter().map(whole_if_possible).collect::<Vec<_>>().into()
        }
        value => value,
    }
}

/// A value as `--set` takes it.
pub(crate) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub(crate) fn read_toml<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "is longer than {MAX_FILE_BYTES} bytes; is this the right file?"
    );
    Ok(toml::from_str(str::from_utf8(&bytes).context("is not UTF-8; save it as UTF-8")?)?)
}

/// Every value with its dotted key.
pub(crate) fn leaves(table: Table) -> Vec<(String, Value)> {
    (table.into_iter())
        .flat_map(|(key, value)| match value {
            Value::Table(inner) => leaves(inner)
                .into_iter()
                .map(|(name, value)| (format!("{key}.{name}"), value))
                .collect(),
            value => vec![(key, value)],
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::super::preset_names;
    use super::*;

    #[test]
    fn every_preset_is_valid_and_survives_a_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for name in preset_names() {
            let settings = Settings::preset(name).unwrap().with("align.lambda", "3").unwrap();
            settings.validate().unwrap();
            let text =
                format!("\u{feff}{}", toml::to_string(&settings).unwrap().replace('\n', "\r\n"));
            std::fs::write(&file, text).unwrap();
            assert_eq!(Settings::read(file.path()).unwrap(), settings);
        }
    }

    fn read(text: &str) -> Settings {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Settings::read(file.path()).unwrap()
    }

    #[test]
    fn a_stored_run_takes_a_missing_key_from_the_defaults_and_not_from_its_preset() {
        let stored =
            Settings::preset("scenes-vanilla").unwrap().with("model.tag_grounding", "false");
        let (stored, preset) = (stored.unwrap(), Settings::preset("scenes-vanilla").unwrap());
        assert_ne!(stored, preset);
        let text = toml::to_string(&stored).unwrap();
        let older =
            text.replace("tag_grounding = false\n", "").replace("fit_micro_batch = true\n", "");
        assert_eq!(text.lines().count() - older.lines().count(), 2);
        assert_eq!(read(&older), stored);
        assert_eq!(
            read("format_version = 1\npreset = 'scenes-vanilla'\nmodel.kind = 'vanilla'"),
            preset
        );
    }

    #[test]
    fn a_micro_batch_that_the_user_has_set_is_not_fitted() {
        let mut preset = Settings::preset("uniter").unwrap();
        assert!(
            preset.fits_micro_batch()
                && read(&toml::to_string(&preset).unwrap()).fits_micro_batch()
        );
        let same = preset.train.micro_tokens.to_string();
        assert!(!preset.clone().with("train.micro_tokens", &same).unwrap().fits_micro_batch());
        let file = format!("preset = 'uniter'\ntrain.micro_tokens = {same}\n");
        assert!(!read(&file).fits_micro_batch());
        assert!(read(&format!("{file}{FIT} = true")).fits_micro_batch());
        preset.train.micro_tokens += 1;
        assert!(!preset.fits_micro_batch());
    }

    #[test]
    fn a_wrong_setting_is_named() {
        for (key, value, hint) in [
            ("align.lamda", "1", "did you mean `align.lambda`?"),
            ("epochs", "1", "did you mean `train.epochs`?"),
            ("optimiser.kind", "sgd", "did you mean `optimizer.kind`?"),
            ("train.learning-rate", "1", "did you mean `optimizer.learning_rate`?"),
            ("model.layers", "2", "model.width"),
            ("model.width", "-2", "invalid value"),
            ("model.width", "7", "even"),
            ("model.kind", "uniter", "preset"),
            ("align.similarity", "cos", "cosine"),
            ("align.lambda", "nan", "0 or more"),
            ("train.batch", "many", "invalid type"),
        ] {
            let changed = Settings::preset("vanilla").unwrap().with(key, value);
            let error = changed.and_then(|settings| settings.validate()).unwrap_err().to_string();
            assert!(error.contains(key) && error.contains(hint), "{error}");
        }
    }

    #[test]
    fn the_manual_lists_every_setting() {
        let manual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/settings.md");
        let manual = std::fs::read_to_string(manual).unwrap();
        for name in preset_names() {
            for (key, _) in leaves(Table::try_from(Settings::preset(name).unwrap()).unwrap()) {
                assert!(manual.contains(&format!("`{key}`")), "{key} is not in docs/settings.md");
            }
        }
    }
}
