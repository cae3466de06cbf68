package group

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

const (
	// protocolVersion covers every type in this file, and how collectives cut their work.
	protocolVersion = 2
	// maxMessage holds the roster of MaxSize ranks, and the tokens of MaxBuffers.
	maxMessage = 16 << 20
)

// A card is what a rank brings to the meeting, which answers with a welcome. Any byte
// after that exchange says that the rank's time is up.
type card struct {
	Version int   `json:"version"`
	Rank    int   `json:"rank"`
	Size    int   `json:"size"`
	Epoch   int64 `json:"epoch"` // its last
	member
	Regions map[string]int64 `json:"regions,omitempty"` // their sizes, by name
}

type welcome struct {
	// Recall asks for the guest's past, which is later than any that the meeting knows.
	Recall bool `json:"recall,omitempty"`
}

// A past is the last epoch that a rank has been in, or 0, and the IDs of its members.
type past struct {
	Epoch   int64           `json:"epoch"`
	Members map[string]bool `json:"members"`
}

// leftOut reports whether a rank has been in the group, but not in this epoch. It has been
// replaced, so it must not slip back into its old place with its old bytes.
func (p *past) leftOut(c card) bool { return c.Epoch != 0 && c.Epoch <= p.Epoch && !p.Members[c.ID] }

type member struct {
	ID string `json:"id"` // of its engine
	// Address lacks the host, on a card, if that is the meeting's own.
	Address string `json:"address"`
	// Mailbox names its listener for streams. It is new and secret in each epoch, so
	// only the epoch's members can ask for a link or a region.
	Mailbox string `json:"mailbox"`
}

// A roster is the meeting's answer.
type roster struct {
	Fault   *fault           `json:"fault,omitempty"`
	Epoch   int64            `json:"epoch"`
	Members []member         `json:"members"`
	Regions map[string]int64 `json:"regions,omitempty"` // that any member has brought
}

func (r roster) past() *past {
	p := &past{r.Epoch, make(map[string]bool, len(r.Members))}
	for _, m := range r.Members {
		p.Members[m.ID] = true
	}
	return p
}

// A request opens each stream to a mailbox. It asks for a region, or else for a link.
type request struct {
	Rank   int        `json:"rank"`
	Region *regionKey `json:"region,omitempty"`
}

type answer struct {
	Granted bool   `json:"granted"`
	Token   string `json:"token,omitempty"`
}

// A regionKey tells a region from an earlier one of its name.
type regionKey struct {
	Name string `json:"name"`
	// Serial is the number of the collective that shared it, or 0 if it came with the epoch.
	Serial int64 `json:"serial"`
}

// A message is what travels on a link. One field is set, but for Faults with Bye.
type message struct {
	Tally   *tally   `json:"tally,omitempty"`
	Verdict *verdict `json:"verdict,omitempty"`
	Offer   *offer   `json:"offer,omitempty"`
	// Have is how many pieces of the offer can now be read.
	Have   int     `json:"have,omitempty"`
	Signal *signal `json:"signal,omitempty"`
	// GotVerdict and GotSignal confirm those. A stream loses what is on its way when a
	// process ends, and that may be the first thing that the sender does next.
	GotVerdict bool `json:"got_verdict,omitempty"`
	GotSignal  bool `json:"got_signal,omitempty"`
	// Roll asks whether the other has reached that collective, and Present says so.
	Roll    int64   `json:"roll,omitempty"`
	Present int64   `json:"present,omitempty"`
	Faults  []fault `json:"faults,omitempty"`
	// Bye is the last message, and says why.
	Bye string `json:"bye,omitempty"`
}

// A tally is the calls that the ranks of a subtree have made.
type tally struct {
	Votes []vote `json:"votes"`
	Hint  string `json:"hint,omitempty"` // empty unless all have given the same
}

type vote struct {
	Call     string `json:"call"`
	Declined bool   `json:"declined,omitempty"` // Call is then the reason
	Count    int    `json:"count"`
	Rank     int    `json:"rank"` // the lowest that made it
}

type verdict struct {
	Mismatch *fault `json:"mismatch,omitempty"`
	Hint     string `json:"hint,omitempty"`
}

// An offer has a token for each store of a layout.
type offer struct {
	Tokens []string `json:"tokens"`
	Have   int      `json:"have"`
}

type signal struct {
	Region regionKey `json:"region"`
	Value  uint32    `json:"value"`
}

// frame returns a length and then JSON. None of the types above can fail to encode.
func frame(v any) []byte {
	body, _ := json.Marshal(v)
	return append(binary.LittleEndian.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body))), body...)
}

func writeFrame(w io.Writer, v any) error {
	_, err := w.Write(frame(v))
	return err
}

// readFrame reads no byte past the frame.
func readFrame(r io.Reader, v any) error {
	var head [4]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return err
	}
	size := binary.LittleEndian.Uint32(head[:])
	if size > maxMessage {
		return fmt.Errorf("a message of %d bytes is over the limit of %d", size, maxMessage)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return json.Unmarshal(body, v)
}
