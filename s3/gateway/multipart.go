package gateway

import (
	"bytes"
	"cmp"
	"crypto/md5"
	"encoding/hex"
	"encoding/xml"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/headrace/headrace/s3/gateway/internal/fault"
	"github.com/headrace/headrace/s3/gateway/internal/sigv4"
	"github.com/headrace/headrace/s3/gateway/internal/store"
	"github.com/headrace/headrace/s3/internal/checksum"
)

func (c *call) createUpload() error {
	headers, errHeaders := c.objectHeaders()
	algorithm, errAlgorithm := algorithmIn(c.r.Header, "x-amz-checksum-algorithm")
	if err := cmp.Or(errHeaders, errAlgorithm); err != nil {
		return err
	}
	info := store.UploadInfo{Key: c.key, Headers: headers, Algorithm: algorithm}
	info.Composite = algorithm != checksum.None && algorithm != checksum.CRC64NVME
	switch kind := strings.ToUpper(c.r.Header.Get("X-Amz-Checksum-Type")); {
	case kind == "" || kind == checksum.Composite && info.Composite:
	case kind == checksum.FullObject && algorithm.IsCRC():
		info.Composite = false
	default:
		return fault.InvalidRequest.Errorf("The checksum type %q cannot be used with the checksum algorithm %q.", kind, algorithm)
	}
	id, err := c.bucket.CreateUpload(info)
	if err != nil {
		return err
	}
	if algorithm != checksum.None {
		c.set("x-amz-checksum-algorithm", algorithm.String())
		c.set("x-amz-checksum-type", checksumType(info))
	}
	return c.result("InitiateMultipartUploadResult", struct {
		Bucket, Key name
		UploadID    string `xml:"UploadId"`
	}{name(c.bucketName), name(c.key), id})
}

// checksumType is empty for an upload that named no algorithm.
func checksumType(info store.UploadInfo) string {
	switch {
	case info.Composite:
		return checksum.Composite
	case info.Algorithm != checksum.None:
		return checksum.FullObject
	}
	return ""
}

func objectAlgorithm(upload *store.Upload) checksum.Algorithm {
	return cmp.Or(upload.Algorithm, defaultChecksum)
}

func partETag(part store.Part) string { return `"` + hex.EncodeToString(part.MD5) + `"` }

var errPartNumber = fault.InvalidArgument.Errorf("Part number must be an integer between 1 and %d, inclusive.", store.MaxParts)

func (c *call) partNumber() (int, error) {
	number, err := c.number("partNumber", 0)
	if err != nil || number < 1 || number > store.MaxParts {
		return 0, errPartNumber
	}
	return number, nil
}

func (c *call) openUpload() (*store.Upload, error) {
	return c.bucket.Upload(c.key, c.query.Get("uploadId"))
}

func (c *call) openPart() (upload *store.Upload, number int, err error) {
	if number, err = c.partNumber(); err == nil {
		upload, err = c.openUpload()
	}
	return upload, number, err
}

func commitPart(upload *store.Upload, draft *store.PartDraft, d *digests) (store.Part, error) {
	return draft.Commit(store.Part{
		MD5: d.md5.Sum(nil), Checksum: d.sum(cmp.Or(d.claimed.Algorithm, upload.Algorithm)), Term: d.sum(objectAlgorithm(upload)).Value,
	})
}

func (c *call) uploadPart() error {
	upload, number, err := c.openPart()
	if err != nil {
		return err
	}
	defer upload.Close()
	p, err := c.payload()
	if err != nil {
		return err
	}
	if claimed := p.claimed.Algorithm; claimed != upload.Algorithm && (upload.Composite || claimed != checksum.None && upload.Algorithm != checksum.None) {
		return fault.InvalidRequest.Errorf("Checksum type mismatch: the upload was created for %v, and the part has %s.", upload.Algorithm, cmp.Or(claimed.String(), "none"))
	}
	draft, err := upload.NewPart(number, p.size)
	if err != nil {
		return err
	}
	defer draft.Close()
	if err := c.receive(p, draft, objectAlgorithm(upload)); err != nil {
		return err
	}
	part, err := commitPart(upload, draft, p.digests)
	if err != nil {
		return err
	}
	if part.Checksum.Algorithm != checksum.None {
		c.set(part.Checksum.Algorithm.Header(), part.Checksum.String())
	}
	return c.stored(p, partETag(part))
}

func (c *call) abortUpload() error {
	upload, err := c.openUpload()
	if err != nil {
		return err
	}
	defer upload.Close()
	if err := upload.Abort(); err != nil {
		return err
	}
	return c.reply(http.StatusNoContent, nil)
}

type chosenPart struct {
	PartNumber int
	ETag       string
	Others     []element `xml:",any"`
}

func (c *call) completeUpload() error {
	condition, errCondition := c.writeCondition()
	claimed, errClaimed := claimedChecksum(c.r.Header) // the object's, not the document's
	claimedMD5, errMD5 := contentMD5(c.r.Header)
	document, errDocument := c.readDocument(&digests{claimedMD5: claimedMD5})
	if err := cmp.Or(errCondition, errClaimed, errMD5, errDocument); err != nil {
		return err
	}
	var request struct {
		XMLName xml.Name     `xml:"CompleteMultipartUpload"`
		Parts   []chosenPart `xml:"Part"`
	}
	if err := parseDocument(document, &request); err != nil {
		return err
	} else if len(request.Parts) == 0 {
		return fault.MalformedXML.Errorf("An upload needs at least one part.")
	}
	var info store.Info
	upload, err := c.openUpload()
	if err == nil {
		defer upload.Close()
		info, err = upload.Complete(condition, func(arrived map[int]store.Part) ([]store.Part, store.Attributes, error) {
			parts, err := chooseParts(upload, request.Parts, arrived)
			if err != nil {
				return nil, store.Attributes{}, err
			}
			attributes, size := joinDigests(upload, parts)
			return parts, attributes, c.checkWhole(claimed, attributes.Checksum, size)
		})
	}
	if errors.Is(err, fault.NoSuchUpload) {
		// A client whose first request timed out, or lost its answer, sends it again.
		if object, errOpen := c.bucket.Open(c.key); errOpen == nil {
			if object.File.Close(); completes(request.Parts, c.query.Get("uploadId"), &object.Info) {
				info, err = object.Info, nil
			}
		}
	}
	if err != nil {
		return err
	}
	scheme := "http://"
	if c.r.TLS != nil {
		scheme = "https://"
	}
	return c.result("CompleteMultipartUploadResult", struct {
		Location     string
		Bucket, Key  name
		ETag         string
		Checksum     *element
		ChecksumType string
	}{scheme + c.r.Host + sigv4.Escape(c.r.URL.Path, "/"), name(c.bucketName), name(c.key), info.ETag, checksumOf(info.Checksum), info.Checksum.Type()})
}

// completes reports whether an object is what these parts of an upload make.
func completes(chosen []chosenPart, id string, info *store.Info) bool {
	etags := md5.New()
	for _, part := range chosen {
		sum, _ := hex.DecodeString(strings.Trim(part.ETag, `"`))
		etags.Write(sum)
	}
	return id != "" && info.UploadID == id && bytes.Equal(etags.Sum(nil), info.MD5)
}

func chooseParts(upload *store.Upload, chosen []chosenPart, arrived map[int]store.Part) (parts []store.Part, _ error) {
	for i := range chosen[1:] {
		if chosen[i].PartNumber >= chosen[i+1].PartNumber {
			return nil, fault.InvalidPartOrder.Errorf("The list of parts was not in ascending order.")
		}
	}
	for i, choice := range chosen {
		part, ok := arrived[choice.PartNumber]
		if !ok || !sameETag(strings.TrimSpace(choice.ETag), partETag(part)) {
			return nil, fault.InvalidPart.Errorf("Part %d has not been uploaded, or has another ETag.", choice.PartNumber)
		}
		summed := false
		for _, other := range choice.Others {
			if algorithm, ok := strings.CutPrefix(other.XMLName.Local, checksumElement); ok && other.Value != "" {
				if summed = true; algorithm != part.Checksum.Algorithm.String() || strings.TrimSpace(other.Value) != part.Checksum.String() {
					return nil, fault.InvalidPart.Errorf("Part %d does not have this %s.", part.Number, other.XMLName.Local)
				}
			}
		}
		switch {
		case upload.Composite && !summed:
			return nil, fault.InvalidRequest.Errorf("The upload was created with a %v checksum, which is missing for part %d.", upload.Algorithm, part.Number)
		case upload.Composite && part.Number != i+1:
			return nil, fault.InvalidPartOrder.Errorf("With a composite checksum, parts must be numbered from 1 without gaps.")
		}
		parts = append(parts, part)
	}
	if i := slices.IndexFunc(parts[:len(parts)-1], func(part store.Part) bool { return part.Size < store.MinPartSize }); i >= 0 {
		return nil, fault.EntityTooSmall.Errorf("Part %d has %d bytes, and each but the last needs 5 MiB.", parts[i].Number, parts[i].Size)
	}
	return parts, nil
}

// joinDigests makes an object's digests of those of its parts, and reads none of its bytes.
func joinDigests(upload *store.Upload, parts []store.Part) (_ store.Attributes, size int64) {
	sum := checksum.Sum{Algorithm: objectAlgorithm(upload)}
	etags, terms := md5.New(), sum.Algorithm.New()
	for _, part := range parts {
		etags.Write(part.MD5)
		if size += part.Size; upload.Composite {
			terms.Write(part.Term)
		} else {
			sum.Value = sum.Algorithm.Combine(sum.Value, part.Term, part.Size)
		}
	}
	if upload.Composite {
		sum.Value, sum.Parts = terms.Sum(nil), len(parts)
	}
	return store.Attributes{MD5: etags.Sum(nil), Checksum: sum}, size
}

// checkWhole compares the object with what the request's headers claim of it.
func (c *call) checkWhole(claimed, sum checksum.Sum, size int64) error {
	kind, claimedSize := strings.ToUpper(c.r.Header.Get("X-Amz-Checksum-Type")), c.r.Header.Get("X-Amz-Mp-Object-Size")
	switch {
	case claimedSize != "" && claimedSize != strconv.FormatInt(size, 10):
		return fault.InvalidRequest.Errorf("x-amz-mp-object-size is %q, but the parts have %d bytes.", claimedSize, size)
	case kind != "" && kind != sum.Type():
		return fault.BadDigest.Errorf("The upload was created with the checksum type %s, not %q.", sum.Type(), kind)
	case claimed.Algorithm == checksum.None:
		return nil
	case claimed.Algorithm != sum.Algorithm:
		return fault.InvalidRequest.Errorf("The upload's checksum is %v, not %v.", sum.Algorithm, claimed.Algorithm)
	case !bytes.Equal(claimed.Value, sum.Value) || claimed.Parts != 0 && claimed.Parts != sum.Parts:
		return errChecksum(sum.Algorithm)
	}
	return nil
}
