// Light or dark: the system's choice, unless the user made another.

const system = matchMedia("(prefers-color-scheme: dark)");

export const isDark = () => (localStorage.theme ? localStorage.theme === "dark" : system.matches);

function apply() {
  document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
  dispatchEvent(new Event("themechange"));
}

export function startTheme(button) {
  button.onclick = () => {
    if (localStorage.theme && isDark() !== system.matches) localStorage.removeItem("theme");
    else localStorage.theme = isDark() ? "light" : "dark";
    apply();
  };
  system.onchange = apply;
  apply();
}
