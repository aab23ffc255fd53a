// The gallery. What it shows is in the address, so that Back, reloading and links all work.

const byId = (id) => document.getElementById(id);
const { variants, views, questions, maps, images } = JSON.parse(byId("data").textContent);
const isLabelled = Boolean(questions?.[0].labels);
const CARDS_AT_ONCE = 6;
const MOST_CARDS_RESTORED = 600;

function viewOf(variant, question) {
  const [picks, probabilities, agreements, hits, explanation] = views[variants[variant].view][question];
  return { picks, probabilities, agreements, hits, explanation, solves: hits[0] && hits[1] };
}

// Each takes the views of A and B.
const FILTERS = {
  all: { name: "All", passes: () => true },
  "answer-b": { name: "Only B has the answer right", needsTwo: true, passes: (a, b) => b.hits[0] && !a.hits[0] },
  "answer-a": { name: "Only A has the answer right", needsTwo: true, passes: (a, b) => a.hits[0] && !b.hits[0] },
  "only-b": { name: "Only B has both tasks right", needsTwo: true, needsRationales: true, passes: (a, b) => b.solves && !a.solves },
  "only-a": { name: "Only A has both tasks right", needsTwo: true, needsRationales: true, passes: (a, b) => a.solves && !b.solves },
  wrong: { name: "B's answer is wrong", passes: (_, b) => !b.hits[0] },
  lucky: { name: "B has the right rationale for a wrong answer", needsRationales: true, passes: (_, b) => !b.hits[0] && b.hits[1] },
  lowest: { name: "B's lowest agreement", needsRationales: true, passes: (_, b) => b.agreements[0] !== null },
};

function filtersFor({ a, b }) {
  if (!isLabelled) return ["all"];
  const hasRationales = questions.some(({ choices }) => choices[1].length > 0);
  const applies = ({ needsTwo, needsRationales }) => (!needsTwo || a !== b) && (!needsRationales || hasRationales);
  return Object.keys(FILTERS).filter((key) => applies(FILTERS[key]));
}

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const variant = (key, otherwise) => (/^\d+$/.test(given.get(key)) && variants[+given.get(key)] ? +given.get(key) : otherwise);
  const b = variant("b", Math.max(0, variants.findIndex(({ baseline }, own) => baseline !== own)));
  const state = { a: variant("a", variants[b].baseline), b };
  for (const key of ["type", "search", "question", "cards"]) state[key] = given.get(key) ?? "";
  state.filter = filtersFor(state).includes(given.get("filter")) ? given.get("filter") : "all";
  return state;
}

// Browsers refuse to change the address many times in a row, so it can lag behind a search.
let state;

const addressOf = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value !== ""))}`;
const change = (changes) => (location.hash = addressOf({ ...state, question: "", cards: "", ...changes }));

// A search has whole words, and phrases in quotes.
function patternsOf(search) {
  const terms = [...search.matchAll(/["“”]([^"“”]*)["“”]?|[^\s"“”]+/g)].map(([word, phrase]) => (phrase ?? word).trim()).filter(Boolean);
  // Scripts without spaces have no edges of words.
  const edge = (character, look) => (/[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{P}]/u.test(character) ? "" : `(?${look}[\\p{L}\\p{N}])`);
  const escaped = (term) => term.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, " +");
  return terms.map((term) => edge([...term][0], "<!") + escaped(term) + edge([...term].at(-1), "!"));
}

// `parts` are text, a tag, text, and so on.
function withTags(parts) {
  const patterns = patternsOf(state.search);
  const found = patterns.length > 0 ? [...parts.join("").matchAll(new RegExp(patterns.join("|"), "giu"))] : [];
  let end = 0;
  return parts.map((part, place) => {
    const start = end;
    end += part.length;
    const cuts = found.flatMap(({ index, 0: text }) => [index, index + text.length]).map((at) => Math.min(Math.max(at - start, 0), part.length));
    const pieces = [0, ...cuts].map((from, cut) => part.slice(from, cuts[cut]));
    return element("span", place % 2 ? "tag" : "", ...pieces.map((piece, cut) => (cut % 2 && piece ? element("mark", "", piece) : piece)));
  });
}

function photoOf(index, [letter, variant], task, choice, isEnlarged) {
  const question = questions[index];
  const map = maps[index][variants[variant].view][task]?.[choice];
  const [photo, objects] = picture(images[question.image], question, map, isEnlarged);
  const caption = [element("b", "", `${letter}: ${variants[variant].name}`), element("div", "", objects)];
  if (isEnlarged) {
    const kind = `${!isLabelled ? "The" : choice === question.labels[task] ? "The correct" : "A wrong"} ${["answer", "rationale"][task]}: `;
    caption.unshift(element("div", "named", kind, ...withTags(question.choices[task][choice])));
  }
  return [photo, caption];
}

// Returns the figure, and what shows a choice in it. Its button stays, and so keeps the focus.
function figure(index, side, task) {
  const button = Object.assign(element("button", "enlarge"), { ariaLabel: `Enlarge the picture of ${side[0]}` });
  const caption = element("figcaption", "");
  const show = (choice) => {
    const [photo, lines] = photoOf(index, side, task, choice, false);
    button.replaceChildren(photo);
    caption.replaceChildren(...lines);
    button.onclick = () => {
      const [large, named] = photoOf(index, side, task, choice, true);
      byId("enlarged").lastChild.replaceChildren(element("figure", "", large, element("figcaption", "", ...named)));
      byId("enlarged").showModal();
    };
  };
  return [element("figure", "", button, caption), show];
}

function taskPanel(index, sides, task) {
  const { labels, choices } = questions[index];
  const label = labels?.[task];
  const figures = maps[index] ? sides.map((side) => figure(index, side, task)) : [];
  let pinned;
  const rows = choices[task].map((text, choice) => {
    const chances = sides.map(([, variant]) => {
      const { picks, probabilities, hits } = viewOf(variant, index);
      if (probabilities[task].length === 0) return element("td", "", "–");
      const kind = picks[task] !== choice ? "" : !isLabelled ? "picked" : hits[task] ? "right" : "wrong";
      return element("td", "", element("span", `chance ${kind}`, percent(probabilities[task][choice])));
    });
    const row = element("tr", "choice", element("td", "mark", choice === label ? "✓" : ""), element("td", "text", ...withTags(text)), ...chances);
    row.tabIndex = 0;
    row.onmouseenter = row.onfocus = () => show(choice);
    row.onmouseleave = row.onblur = () => show(pinned);
    row.onclick = () => pin(choice);
    row.onkeydown = (event) => {
      if (!["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      pin(choice);
    };
    return row;
  });
  const show = (choice) => {
    if (rows[choice].classList.contains("shown")) return;
    for (const [, showInFigure] of figures) showInFigure(choice);
    rows.forEach((row, at) => row.classList.toggle("shown", at === choice));
  };
  const pin = (choice) => {
    pinned = choice;
    rows.forEach((row, at) => row.classList.toggle("pinned", at === choice));
    show(choice);
  };
  pin(label ?? viewOf(sides.at(-1)[1], index).picks[task]);
  const heading = Object.assign(element("th", "text", ["Answers", `Rationales, given ${isLabelled ? "the correct" : "its own"} answer`][task]), { colSpan: 2 });
  const header = element("tr", "", heading, ...sides.map(([letter]) => element("th", "", letter)));
  // Below the choices, the pictures' captions can change their height without moving a row.
  return element("div", "task", element("table", "", header, ...rows), element("div", "pictures", ...figures.map(([made]) => made)));
}

function card(index, { a, b }) {
  const { id, text, type, evidence, choices } = questions[index];
  const sides = a === b ? [["B", b]] : [["A", a], ["B", b]];
  const facts = [type];
  if (evidence.length > 0) facts.push(`evidence [${evidence.join(", ")}]`);
  for (const [letter, variant] of sides) {
    const [agreement, control] = viewOf(variant, index).agreements;
    if (agreement !== null && isLabelled) facts.push(`agreement of ${letter} ${percent(agreement)}, with wrong choices ${percent(control)}`);
  }
  const link = Object.assign(element("a", "", id), { href: addressOf({ a, b, question: id }), title: "A link to this question" });
  const asked = [0, 1].filter((task) => choices[task].length > 0);
  const tasks = element("div", "tasks", ...asked.map((task) => taskPanel(index, sides, task)));
  const made = element("article", "card", element("h3", "", ...withTags(text)), element("p", "note", link, ` · ${facts.join(" · ")}`), tasks);
  for (const [letter, variant] of sides) {
    const { picks, explanation } = viewOf(variant, index);
    if (explanation === null) continue;
    const lead = element("b", "", `${letter} explains “`, ...withTags(choices[0][picks[0]]), "”: ");
    tasks.before(element("p", "written", lead, explanation || "(nothing)"));
  }
  if (!maps[index]) made.append(element("p", "note missing", `This page had no room for the picture. To get it, make the report with --picture ${id}`));
  return Object.assign(made, { tabIndex: -1 });
}

let searchable;

// A search finds the question that has it as its id, or else those that have all of its terms.
function matching({ type, search, question }) {
  const all = [...questions.keys()];
  const named = questions.findIndex(({ id }) => id === (question || search.trim()));
  if (named >= 0 || question) return named >= 0 ? [named] : [];
  const terms = patternsOf(search).map((pattern) => new RegExp(pattern, "iu"));
  if (terms.length > 0) searchable ??= questions.map(({ id, text, choices }) => [[id], text, ...choices.flat()].map((parts) => parts.join("")).join("\n"));
  return all.filter((index) => (!type || questions[index].type === type) && terms.every((term) => term.test(searchable[index])));
}

let listed = [];

function showMore(count) {
  const cards = byId("cards");
  const next = listed.slice(cards.children.length, cards.children.length + count).map((index) => card(index, state));
  cards.append(...next);
  byId("more").hidden = cards.children.length === listed.length;
  byId("count").textContent = listed.length === 0 ? "No question matches." : `Showing ${cards.children.length} of ${listed.length} questions.`;
  return next;
}

function showGallery(wanted) {
  state = wanted;
  for (const key of ["a", "b", "type"]) byId(key).value = state[key];
  byId("search").value = state.question || state.search;
  const found = matching(state).map((index) => ({ index, a: viewOf(state.a, index), b: viewOf(state.b, index) }));
  const hadFocus = byId("filters").contains(document.activeElement);
  const buttons = filtersFor(state).map((filter) => {
    const passing = found.filter(({ a, b }) => FILTERS[filter].passes(a, b));
    if (filter === state.filter) {
      if (filter === "lowest") passing.sort((x, y) => x.b.agreements[0] - y.b.agreements[0]);
      listed = passing.map(({ index }) => index);
    }
    const button = element("button", "", FILTERS[filter].name, element("span", "total", passing.length));
    return Object.assign(button, { value: filter, ariaPressed: filter === state.filter, onclick: () => change({ filter }) });
  });
  byId("filters").replaceChildren(...buttons);
  if (hadFocus) buttons.find(({ value }) => value === state.filter).focus();
  byId("cards").replaceChildren();
  showMore(Math.min(Math.max(+state.cards || 0, CARDS_AT_ONCE), MOST_CARDS_RESTORED));
  if (state.question) byId("gallery").scrollIntoView();
}

// The links to sections must not replace the gallery's state in the address.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const section = Object.assign(byId(link.hash.slice(1)), { tabIndex: -1 });
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  };
}

byId("gallery").hidden = variants.length === 0;
if (variants.length > 0) {
  for (const key of ["a", "b"]) {
    byId(key).append(...variants.map(({ name }, index) => new Option(name, index)));
    byId(key).onchange = () => change({ [key]: byId(key).value });
  }
  const types = [...new Set(questions.map(({ type }) => type))].sort();
  byId("type").append(new Option("Every type", ""), ...types.map((type) => new Option(type, type)));
  byId("type").onchange = () => change({ type: byId("type").value });
  byId("search").oninput = () => {
    showGallery({ ...state, question: "", cards: "", search: byId("search").value });
    history.replaceState(null, "", addressOf(state));
  };
  byId("more").onclick = () => {
    showMore(CARDS_AT_ONCE)[0].focus();
    state.cards = byId("cards").children.length;
    history.replaceState(null, "", addressOf(state));
  };
  byId("enlarged").onclick = () => byId("enlarged").close();
  window.onhashchange = () => showGallery(readState());
  showGallery(readState());
}
