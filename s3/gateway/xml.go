package gateway

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/internal/checksum"
)

const (
	// maxDocument holds 1,000 keys of the greatest length, all in entities.
	maxDocument = 8 << 20
	// maxMarkup is more than twice what 10,000 parts need. It bounds tags, their
	// nesting and attributes, each of which takes far more memory than text.
	maxMarkup = 1 << 18
)

// A name is a key or part of one. encoding/xml would replace the characters that
// XML 1.0 lacks, and so make it another key; S3 writes references to them.
type name string

func (n name) MarshalXML(e *xml.Encoder, start xml.StartElement) error {
	var escaped strings.Builder
	for _, r := range n {
		if r < ' ' || r == '<' || r == '>' || r == '&' || r == 0x85 || r == 0x2028 || r == 0xfffe || r == 0xffff {
			fmt.Fprintf(&escaped, "&#x%X;", r)
		} else {
			escaped.WriteRune(r)
		}
	}
	return e.EncodeElement(struct {
		Text string `xml:",innerxml"`
	}{escaped.String()}, start)
}

// timestamp has whole seconds, to agree with Last-Modified.
func timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05") + ".000Z" }

// An element is one whose name is not fixed, such as ChecksumCRC32.
type element struct {
	XMLName xml.Name
	Value   string `xml:",chardata"`
}

const checksumElement = "Checksum"

func checksumOf(sum checksum.Sum) *element {
	if sum.Algorithm == checksum.None {
		return nil
	}
	return &element{xml.Name{Local: checksumElement + sum.Algorithm.String()}, sum.String()}
}

type owner struct{ ID, DisplayName string }

// theOwner has everything, whichever access key made it.
var theOwner = &owner{"headrace", "headrace"}

// readDocument reads the body whole, and checks it against d.
func (c *call) readDocument(d *digests) ([]byte, error) {
	tooLong := fault.MaxMessageLengthExceeded.Errorf("The XML of a request can have at most %d bytes, and %d tags and attributes.", maxDocument, maxMarkup)
	if c.body.Size > maxDocument {
		return nil, tooLong
	}
	document, err := io.ReadAll(io.LimitReader(c.body, maxDocument+1))
	if err != nil {
		return nil, err
	} else if len(document) > maxDocument || bytes.Count(document, []byte("<"))+bytes.Count(document, []byte("=")) > maxMarkup {
		return nil, tooLong
	}
	_, _ = d.into(io.Discard, checksum.None).Write(document)
	return document, d.verify(c.body.Trailer)
}

func parseDocument(document []byte, into any) error {
	if err := xml.Unmarshal(bytes.TrimPrefix(document, []byte("\uFEFF")), into); err != nil {
		return fault.MalformedXML.Errorf("The XML is not well-formed, or not what the operation takes: %.200v.", err)
	}
	return nil
}
