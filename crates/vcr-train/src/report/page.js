"use strict";
// The gallery. Shares in its data are per mille. Text enters the page only as text nodes.

const { pairings, questions, images } = JSON.parse(document.getElementById("data").textContent);
const CARDS_AT_ONCE = 6;
const LABELLED_FROM = 80;
const byId = (id) => document.getElementById(id);
const percent = (perMille) => `${Math.round(perMille / 10)} %`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function withTags(text) {
  const parts = text.split(/(\[\d+(?:, \d+)*\])/);
  return parts.map((part, index) => (index % 2 ? element("span", "tag", part) : part));
}

// Returns the picture, and a function that shades it by one choice's map.
function picture(question, name, maps) {
  const { jpeg, width, height, boxes } = images[question.image];
  const photo = Object.assign(new Image(width, height), { src: `data:image/jpeg;base64,${jpeg}`, alt: "" });
  const frames = boxes.map(([left, top, right, bottom], index) => {
    const frame = element("div", index === question.evidence ? "box evidence" : "box", element("span", ""));
    frame.style.inset = [top, 1000 - right, 1000 - bottom, left].map((side) => `${side / 10}%`).join(" ");
    frame.title = `[${index}] ${question.objects[index]}`;
    return frame;
  });
  const whole = element("span", "");
  const show = (choice) => {
    const map = maps?.[choice] ?? [];
    whole.textContent = maps ? `whole image ${percent(map[0])}` : "no attention";
    frames.forEach((frame, index) => {
      const weight = map[index + 1] ?? 0;
      frame.style.setProperty("--weight", weight / 1000);
      frame.classList.toggle("attended", weight >= LABELLED_FROM);
      frame.firstChild.textContent = weight >= LABELLED_FROM ? `${index} · ${percent(weight)}` : index;
    });
  };
  const caption = element("figcaption", "", element("b", "", name), whole);
  return [element("figure", "", element("div", "photo", photo, ...frames), caption), show];
}

function taskPanel(question, sides, task) {
  const label = question.labels[task];
  const views = sides.map(([, variant]) => question.views[variant]);
  const pictures = sides.map(([name], side) => picture(question, name, views[side].tasks[task].maps));
  const rows = question.choices[task].map((text, choice) => {
    const chances = views.map(({ tasks, picks }) => {
      const kind = picks[task] !== choice ? "" : choice === label ? "right" : "wrong";
      return element("td", "", element("span", `chance ${kind}`, percent(tasks[task].probabilities[choice])));
    });
    const row = element("tr", "choice", element("td", "mark", choice === label ? "✓" : ""), element("td", "text", ...withTags(text)), ...chances);
    row.tabIndex = 0;
    row.onmouseenter = row.onfocus = () => show(choice);
    row.onmouseleave = row.onblur = () => show(label);
    return row;
  });
  const show = (choice) => {
    pictures.forEach(([, shade]) => shade(choice));
    rows.forEach((row, index) => row.classList.toggle("shown", index === choice));
  };
  show(label);
  const heading = element("th", "text", ["Answers", "Rationales, given the correct answer"][task]);
  heading.colSpan = 2;
  const header = element("tr", "", heading, ...sides.map(([name]) => element("th", "", name)));
  const shown = element("div", "pictures", ...pictures.map(([figure]) => figure));
  return element("div", "task", element("h4", "", ["Q→A", "QA→R"][task]), shown, element("table", "", header, ...rows));
}

function card(question, sides) {
  const facts = [question.id];
  if (question.evidence !== null) facts.push(`evidence [${question.evidence}], dashed`);
  for (const [name, variant] of sides) {
    const { agreement } = question.views[variant];
    if (agreement !== null) facts.push(`agreement of ${name} ${percent(1000 * agreement)}`);
  }
  const asked = [0, 1].filter((task) => question.choices[task].length > 0);
  const tasks = element("div", "tasks", ...asked.map((task) => taskPanel(question, sides, task)));
  return element("article", "card", element("h3", "", ...withTags(question.question)), element("p", "note", facts.join(" · ")), tasks);
}

let chosenFilter = 0;

function showMore() {
  const { sides, filters } = pairings[byId("pairing").value];
  const { total, questions: listed } = filters[chosenFilter];
  const cards = byId("cards");
  const next = listed.slice(cards.children.length, cards.children.length + CARDS_AT_ONCE);
  cards.append(...next.map((index) => card(questions[index], sides)));
  byId("more").hidden = cards.children.length === listed.length;
  byId("count").textContent = total === 0 ? "No question passes this filter." : `This page holds ${listed.length} of these ${total} questions.`;
}

function showGallery() {
  const { filters } = pairings[byId("pairing").value];
  chosenFilter = Math.min(chosenFilter, filters.length - 1);
  const buttons = filters.map(({ name, total }, index) => {
    const button = element("button", "", name, element("span", "total", total));
    button.setAttribute("aria-pressed", index === chosenFilter);
    button.onclick = () => {
      chosenFilter = index;
      showGallery();
      byId("filters").children[index].focus();
    };
    return button;
  });
  byId("filters").replaceChildren(...buttons);
  byId("cards").replaceChildren();
  showMore();
}

byId("gallery").hidden = pairings.length === 0;
pairings.forEach(({ table, sides }, index) => {
  byId("pairing").append(new Option(`${sides.map(([name]) => name).join(" beside ")} (${table})`, index));
});
byId("pairing").onchange = showGallery;
byId("more").onclick = showMore;
if (pairings.length > 0) showGallery();
