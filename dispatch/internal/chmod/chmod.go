// Package chmod changes permission bits by the rules of rsync's --chmod.
package chmod

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Rules are applied in order. The zero value changes nothing.
type Rules []rule

type rule struct {
	files, dirs bool
	clear, set  uint16
	// search is set on directories, and on files that someone may execute.
	search uint16
}

var (
	clausePattern = regexp.MustCompile(`^([DF]?)(?:(0?[0-7]{3})|([ugoa]*)((?:[-+=][rwxX]*)+))$`)
	changePattern = regexp.MustCompile(`[-+=][rwxX]*`)
	bitsOf        = map[rune]uint16{'u': 0o700, 'g': 0o070, 'o': 0o007, 'a': 0o777, 'r': 0o444, 'w': 0o222, 'x': 0o111}
)

// Parse reads clauses such as a+rX, go-w, F644 and D755, separated by commas.
func Parse(text string) (Rules, error) {
	if text == "" {
		return nil, nil
	}
	var rules Rules
	for clause := range strings.SplitSeq(text, ",") {
		parts := clausePattern.FindStringSubmatch(strings.TrimSpace(clause))
		if parts == nil {
			return nil, fmt.Errorf("%q is not a change of mode such as a+rX, go-w, F644 or D755", clause)
		}
		only := rule{files: parts[1] != "D", dirs: parts[1] != "F"}
		if octal, err := strconv.ParseUint(parts[2], 8, 16); err == nil {
			only.clear, only.set = 0o777, uint16(octal)
			rules = append(rules, only)
		}
		for _, change := range changePattern.FindAllString(parts[4], -1) {
			rules = append(rules, only.symbolic(parts[3], change))
		}
	}
	if rules.Apply(0o755, true)&0o500 != 0o500 || rules.Apply(0o644, false)&0o400 == 0 {
		return nil, fmt.Errorf("the mode %q would lock out the owner; start a clause with F for files only or D for directories only, as in D755,F644", text)
	}
	return rules, nil
}

func (r rule) symbolic(who, change string) rule {
	users := union(who)
	if who == "" {
		users = 0o777
	}
	bits, search := union(change[1:])&users, uint16(0)
	if strings.Contains(change, "X") {
		search = 0o111 & users
	}
	switch change[0] {
	case '-':
		r.clear = bits | search
	case '=':
		r.clear, r.set, r.search = users, bits, search
	default:
		r.set, r.search = bits, search
	}
	return r
}

func union(letters string) (bits uint16) {
	for _, letter := range letters {
		bits |= bitsOf[letter]
	}
	return bits
}

// Apply returns the changed mode.
func (rules Rules) Apply(mode uint16, isDir bool) uint16 {
	for _, r := range rules {
		if isDir && !r.dirs || !isDir && !r.files {
			continue
		}
		set := r.set
		if isDir || mode&0o111 != 0 {
			set |= r.search
		}
		mode = mode&^r.clear | set
	}
	return mode
}
