package chmod

import "testing"

func TestRules(t *testing.T) {
	// What becomes of a file of mode 600, one of 750 and a directory of 1700.
	for text, want := range map[string][3]uint16{
		"":              {0o600, 0o750, 0o1700},
		"a+rX":          {0o644, 0o755, 0o1755},
		"+r":            {0o644, 0o754, 0o1744},
		"go=":           {0o600, 0o700, 0o1700},
		"g=rX,o-rwx":    {0o640, 0o750, 0o1750},
		"Fa-w+r":        {0o444, 0o554, 0o1700},
		"D755, F0644":   {0o644, 0o644, 0o1755},
		"755,Fu-x,Fg-X": {0o645, 0o645, 0o1755},
	} {
		rules, err := Parse(text)
		if got := [3]uint16{rules.Apply(0o600, false), rules.Apply(0o750, false), rules.Apply(0o1700, true)}; err != nil || got != want {
			t.Errorf("%q: got %o and %v, want %o", text, got, err, want)
		}
	}
	for _, text := range []string{",", "a", "F", "u+s", "4755", "75", "F888", "a+r,", "644", "a-r", "Du-x"} {
		if _, err := Parse(text); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("Dgo+rX-w,F644,=rwx", uint16(0o1640), true)
	f.Fuzz(func(t *testing.T, text string, mode uint16, isDir bool) {
		rules, _ := Parse(text)
		if got := rules.Apply(mode, isDir); got&^0o777 != mode&^0o777 {
			t.Fatalf("%q turned %o into %o", text, mode, got)
		}
	})
}
