// What is on show lives in the address, so that links, reloading and Back all work.

export const parameters = () => new URLSearchParams(location.hash.slice(1));

export const sessionLink = (name) => `#${new URLSearchParams({ session: name })}`;

export const comparisonLink = (names) => `#${new URLSearchParams(names.map((name) => ["compare", name]))}`;

export const compared = () => [...new Set(parameters().getAll("compare"))].filter(Boolean);
