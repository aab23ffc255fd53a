"use strict";
// A picture with its boxes, shaded by attention. Shares are per mille. Text enters only as text nodes.

const ATTENDED_FROM = 80;
const percent = (perMille) => `${Math.round(perMille / 10)} %`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

// A place for a box's number within the picture: inside a large box and beside a small one, over no other number.
function placeLabel([left, top, right, bottom], side, [width, height], taken, boxes) {
  const places = Math.min(right - left, bottom - top) >= 2 * side ? [[left, top], [right - side, top]] : [];
  for (let x = left; x < Math.max(right, left + 1); x += side) places.push([x, top - side], [x, bottom]);
  for (let y = top; y < Math.max(bottom, top + 1); y += side) places.push([left - side, y], [right, y]);
  const squares = places.map(([x, y]) => {
    const corner = [Math.max(0, Math.min(x, width - side)), Math.max(0, Math.min(y, height - side))];
    return [...corner, corner[0] + side, corner[1] + side];
  });
  const isSmall = (box) => (box[2] - box[0]) * (box[3] - box[1]) < 12 * side * side;
  const free = squares.filter((square) => !taken.some((other) => overlap(square, other)));
  return free.find((square) => !boxes.some((box) => isSmall(box) && overlap(square, box))) ?? free[0];
}

// Numbers the attended and the tagged objects or, when it is enlarged, all of them.
function picture(image, question, map, isEnlarged) {
  const size = [1000, (1000 * image.height) / image.width];
  const boxes = image.boxes.map((box) => box.map((share, index) => (share * size[index % 2]) / 1000));
  const weight = (object) => map?.[object + 1] ?? 0;
  const frames = boxes.map(([x, y, right, bottom], object) => {
    const kinds = ["box", weight(object) >= ATTENDED_FROM ? "attended" : "", question.evidence.includes(object) ? "evidence" : ""];
    const frame = shape("rect", { class: kinds.join(" "), x, y, width: right - x, height: bottom - y });
    frame.style.setProperty("--weight", weight(object) / 1000);
    return frame;
  });

  const tags = [question.text, ...question.choices.flat()].flatMap((parts) => parts.filter((_, place) => place % 2));
  const tagged = new Set(tags.join(" ").match(/\d+/g)?.map(Number));
  const named = [...boxes.keys()].filter((object) => isEnlarged || tagged.has(object) || weight(object) >= ATTENDED_FROM);
  named.sort((a, b) => weight(b) - weight(a));
  // Small enough to lie within a cell of the grid.
  const side = Math.min(isEnlarged ? 32 : 52, size[1] / 6.5);
  const taken = [];
  const labels = named.flatMap((object) => {
    const square = placeLabel(boxes[object], side, size, taken, boxes);
    if (!square) return [];
    taken.push(square);
    const [x, y] = square;
    const number = shape("text", { x: x + side / 2, y: y + 0.76 * side, "font-size": 0.72 * side }, object);
    const kind = weight(object) >= ATTENDED_FROM ? "label attended" : "label";
    return [shape("g", { class: kind }, shape("rect", { x, y, width: side, height: side }), number)];
  });

  const photo = Object.assign(new Image(image.width, image.height), { src: `data:image/jpeg;base64,${image.jpeg}`, alt: "" });
  const parts = named.map((object) => `[${object}] ${image.names[object]}${map ? ` ${percent(weight(object))}` : ""}`);
  parts.push(map ? `whole image ${percent(map[0])}` : "no attention");
  const overlay = shape("svg", { viewBox: `0 0 ${size.join(" ")}` }, ...frames, ...labels);
  const framed = element("span", "photo", photo, overlay);
  framed.style.setProperty("--aspect", image.width / image.height);
  return [framed, parts.join(" · ")];
}
