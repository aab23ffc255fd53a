// The gallery. What it shows is in the address, so that Back, reloading and links all work.

const byId = (id) => document.getElementById(id);
const { variants, views, questions, maps, images } = JSON.parse(byId("data").textContent);
const CARDS_AT_ONCE = 6;

function viewOf(variant, question) {
  const [picks, probabilities, agreements] = views[variants[variant].view][question];
  const hits = picks.map((pick, task) => pick === questions[question].labels[task]);
  return { picks, probabilities, agreements, hits, solves: hits[0] && hits[1] };
}

// Each takes the views of A and B.
const FILTERS = {
  all: { name: "All", passes: () => true },
  "only-b": { name: "Only B is right", needsTwo: true, passes: (a, b) => b.solves && !a.solves },
  "only-a": { name: "Only A is right", needsTwo: true, passes: (a, b) => a.solves && !b.solves },
  wrong: { name: "B's answer is wrong", passes: (_, b) => !b.hits[0] },
  lucky: { name: "B has the right rationale for a wrong answer", needsRationales: true, passes: (_, b) => !b.hits[0] && b.hits[1] },
  lowest: { name: "B's lowest agreement", needsRationales: true, passes: (_, b) => b.agreements[0] !== null },
};

function filtersFor({ a, b }) {
  const hasRationales = questions[0].choices[1].length > 0;
  const applies = ({ needsTwo, needsRationales }) => (!needsTwo || a !== b) && (!needsRationales || hasRationales);
  return Object.keys(FILTERS).filter((key) => applies(FILTERS[key]));
}

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const variant = (key, otherwise) => (/^\d+$/.test(given.get(key)) && variants[+given.get(key)] ? +given.get(key) : otherwise);
  const b = variant("b", Math.max(0, variants.findIndex(({ baseline }, own) => baseline !== own)));
  const state = { a: variant("a", variants[b].baseline), b };
  for (const key of ["type", "search", "question"]) state[key] = given.get(key) ?? "";
  state.filter = filtersFor(state).includes(given.get("filter")) ? given.get("filter") : "all";
  return state;
}

// Browsers refuse to change the address many times in a row, so it can lag behind a search.
let state;

const addressOf = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value !== ""))}`;
const change = (changes) => (location.hash = addressOf({ ...state, question: "", ...changes }));

function withTags(text) {
  const parts = text.split(/(\[\d+(?:, \d+)*\])/);
  return parts.map((part, index) => (index % 2 ? element("span", "tag", part) : part));
}

function figure(index, [letter, variant], task, choice, isEnlarged) {
  const question = questions[index];
  const map = maps[index][variants[variant].view][task]?.[choice];
  const [photo, objects] = picture(images[question.image], question, map, isEnlarged);
  const caption = element("figcaption", "", element("b", "", `${letter}: ${variants[variant].name}`), element("div", "", objects));
  if (isEnlarged) return element("figure", "", photo, caption);
  const button = Object.assign(element("button", "enlarge", photo), { ariaLabel: `Enlarge the picture of ${letter}` });
  button.onclick = () => {
    byId("enlarged").lastChild.replaceChildren(figure(index, [letter, variant], task, choice, true));
    byId("enlarged").showModal();
  };
  return element("figure", "", button, caption);
}

function taskPanel(index, sides, task) {
  const { labels, choices } = questions[index];
  const label = labels[task];
  const pictures = element("div", "pictures");
  const rows = choices[task].map((text, choice) => {
    const chances = sides.map(([, variant]) => {
      const { picks, probabilities } = viewOf(variant, index);
      const kind = picks[task] !== choice ? "" : choice === label ? "right" : "wrong";
      return element("td", "", element("span", `chance ${kind}`, percent(probabilities[task][choice])));
    });
    const row = element("tr", "choice", element("td", "mark", choice === label ? "✓" : ""), element("td", "text", ...withTags(text)), ...chances);
    row.tabIndex = 0;
    row.onmouseenter = row.onfocus = () => show(choice);
    row.onmouseleave = () => show(label);
    return row;
  });
  const show = (choice) => {
    if (rows[choice].classList.contains("shown")) return;
    if (maps[index]) pictures.replaceChildren(...sides.map((side) => figure(index, side, task, choice, false)));
    rows.forEach((row, at) => row.classList.toggle("shown", at === choice));
  };
  show(label);
  const heading = Object.assign(element("th", "text", ["Answers", "Rationales, given the correct answer"][task]), { colSpan: 2 });
  const header = element("tr", "", heading, ...sides.map(([letter]) => element("th", "", letter)));
  // Below the choices, the pictures' captions can change their height without moving a row.
  return element("div", "task", element("table", "", header, ...rows), pictures);
}

function card(index, { a, b }) {
  const { id, text, type, evidence, choices } = questions[index];
  const sides = a === b ? [["B", b]] : [["A", a], ["B", b]];
  const facts = [type];
  if (evidence !== null) facts.push(`evidence [${evidence}]`);
  for (const [letter, variant] of sides) {
    const [agreement, control] = viewOf(variant, index).agreements;
    if (agreement !== null) facts.push(`agreement of ${letter} ${percent(agreement)}, with wrong choices ${percent(control)}`);
  }
  const link = Object.assign(element("a", "", id), { href: addressOf({ a, b, question: id }), title: "A link to this question" });
  const asked = [0, 1].filter((task) => choices[task].length > 0);
  const tasks = element("div", "tasks", ...asked.map((task) => taskPanel(index, sides, task)));
  const made = element("article", "card", element("h3", "", ...withTags(text)), element("p", "note", link, ` · ${facts.join(" · ")}`), tasks);
  if (!maps[index]) made.append(element("p", "note missing", `This page had no room for the picture. To get it, make the report with --picture ${id}`));
  return Object.assign(made, { tabIndex: -1 });
}

let searchable;

// A search finds the question that has it as its id, or else those that have all of its words.
function matching({ type, search, question }) {
  const all = [...questions.keys()];
  const named = questions.findIndex(({ id }) => id === (question || search.trim()));
  if (named >= 0 || question) return named >= 0 ? [named] : [];
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length > 0) searchable ??= questions.map(({ id, text, choices }) => [id, text, ...choices.flat()].join(" ").toLowerCase());
  return all.filter((index) => (!type || questions[index].type === type) && words.every((word) => searchable[index].includes(word)));
}

let listed = [];

function showMore() {
  const cards = byId("cards");
  const next = listed.slice(cards.children.length, cards.children.length + CARDS_AT_ONCE).map((index) => card(index, state));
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
  showMore();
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
    showGallery({ ...state, question: "", search: byId("search").value });
    history.replaceState(null, "", addressOf(state));
  };
  byId("more").onclick = () => showMore()[0].focus();
  byId("enlarged").onclick = () => byId("enlarged").close();
  window.onhashchange = () => showGallery(readState());
  showGallery(readState());
}
